"""Files from the Hugging Face hub, named as "hf:ORG/REPO[@REVISION]/FILE"."""

from pathlib import Path

from quaver.errors import ModelError


def parse(source: str) -> tuple[str, str | None, str]:
    """The repository, the revision and the file, which is empty if the source names none."""
    parts = source.removeprefix("hf:").split("/")
    if len(parts) < 2 or not all(parts):
        raise ModelError(f"{source!r} is not of the form hf:ORG/REPO/FILE")
    name, _, revision = parts[1].partition("@")
    return f"{parts[0]}/{name}", revision or None, "/".join(parts[2:])


def download(source: str) -> Path:
    from huggingface_hub import hf_hub_download

    repository, revision, file = parse(source)
    if not file:
        raise ModelError(f"{source!r} names no file; write hf:ORG/REPO/FILE")
    try:
        return Path(hf_hub_download(repository, file, revision=revision))
    except Exception as error:  # the hub's client raises from several unrelated families
        cause = " ".join(str(error).split())
        raise ModelError(f"cannot download {source}: {cause}") from error
