"""Each task object on a hub model: against the model's own library in float, and scored in int8.

    python benchmarks/answers.py minilm stsb-dev.tsv
    python benchmarks/answers.py ms-marco squad-dev.json
    python benchmarks/answers.py sst2 sst2-dev.tsv
    python benchmarks/answers.py ner squad-dev.json
    python benchmarks/answers.py vit imagenet-validation/
    python benchmarks/answers.py detr photos/ --count 200  # transformers' side needs timm

The first samples calibrate, and the next ones are scored. Each int8 model is kept in the user's
cache folder, under `quaver-benchmarks`; delete it to quantize again.
"""

import csv
import json
from pathlib import Path
from typing import Annotated

import numpy as np
import platformdirs
import typer

import quaver
from quaver.cli import run_script
from quaver.data import open_data
from quaver.evaluate import evaluate

COMPARED = 8  # samples that the model's own library runs too


def int8_of(graph, name, samples):
    path = platformdirs.user_cache_path("quaver-benchmarks", ensure_exists=True) / f"{name}.qvr"
    if not path.exists():
        quaver.save(quaver.quantize(graph, samples), path)
    return quaver.load(path)


def pipeline(task, repository, **options):
    import transformers

    return transformers.pipeline(task, repository, device="cpu", **options)


def same(what, ours, theirs):
    difference = np.abs(np.array(ours) - np.array(theirs)).max()
    print(f"float against its library: {what} differ by at most {difference:.1e}")


def same_fields(ours, theirs, *fields):
    """Of two flat lists of answers."""
    exact = [[[answer[name] for name in fields] for answer in side] for side in (ours, theirs)]
    print(f"{len(ours)} answers; {', '.join(fields)} equal: {exact[0] == exact[1]}")
    same("scores", *([answer["score"] for answer in side] for side in (ours, theirs)))


def flat(lists):
    return [item for items in lists for item in items]


def minilm(repository, graph, path, count=500):
    from scipy.stats import spearmanr
    from sentence_transformers import SentenceTransformer

    with path.open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    calibration = [row["sentence1"] for row in rows[1::3]][::8][:64]
    rows = rows[::3][:count]
    texts = [row[side] for side in ("sentence1", "sentence2") for row in rows]
    theirs = SentenceTransformer(repository, device="cpu").encode(texts[::16])
    same("vectors", quaver.Embedder(graph).encode(texts[::16]), theirs)
    for kind, model in (("float", graph), ("int8", int8_of(graph, "minilm", calibration))):
        first, second = np.split(quaver.Embedder(model).encode(texts), 2)
        score = spearmanr((first * second).sum(1), [float(row["score"]) for row in rows])[0]
        print(f"{kind}: Spearman {100 * score:.2f} on {len(rows)} pairs")


def articles(path):
    return [article["paragraphs"] for article in json.loads(path.read_bytes())["data"]]


def ms_marco(repository, graph, path, count=60):
    """A paragraph's first question ranks the first five paragraphs of its article."""
    from sentence_transformers import CrossEncoder

    searches = [
        (paragraph["qas"][0]["question"], [other["context"] for other in article[:5]], number)
        for article in articles(path)
        for number, paragraph in enumerate(article[:5])
    ]
    pairs = [(query, text) for query, texts, _ in searches[:20:2] for text in texts]
    theirs = CrossEncoder(repository, device="cpu").predict(pairs[:COMPARED])
    same("scores", quaver.Reranker(graph).score(pairs[:COMPARED]), theirs)
    searches = searches[20 : 20 + count]
    for kind, model in (("float", graph), ("int8", int8_of(graph, "ms-marco", pairs))):
        reranker = quaver.Reranker(model)
        hits = [reranker.rank(query, texts)[0].corpus_id == own for query, texts, own in searches]
        print(f"{kind}: right paragraph first for {100 * np.mean(hits):.1f}% of {len(hits)}")


def classified(name, task, repository, graph, path, calibrating, count):
    samples = open_data(path, graph)
    values = [x[0] if isinstance(x, list) else str(x) for x in samples.source.values[:COMPARED]]
    theirs = pipeline(task, repository, top_k=2)(values)
    same_fields(flat(quaver.Classifier(graph)(values, top_k=2)), flat(theirs), "label")
    int8 = int8_of(graph, name, samples.select(range(calibrating)))
    report = evaluate(int8, samples.select(range(calibrating, len(samples))[:count]), graph)
    print(f"top-1 on {report.samples}: float {report.against.top1}, int8 {report.top1}")
    print(f"agreement {report.agreement}")


def sst2(repository, graph, path, count=500):
    classified("sst2", "text-classification", repository, graph, path, 64, count)


def vit(repository, graph, path, count=100):
    classified("vit", "image-classification", repository, graph, path, 16, count)


def ner(repository, graph, path, count=60):
    texts = [paragraph["context"] for article in articles(path) for paragraph in article]
    floats = quaver.Classifier(graph)
    theirs = pipeline("token-classification", repository)
    for strategy in ("simple", "first", "max", "average"):
        sides = (run(texts[:3], aggregation_strategy=strategy) for run in (floats, theirs))
        same_fields(*map(flat, sides), "entity_group", "start", "end")
    int8 = quaver.Classifier(int8_of(graph, "ner", texts[::4][:24]))
    wanted, found = (
        {(n, x.entity_group, x.start, x.end) for n, spans in enumerate(answers) for x in spans}
        for answers in (run(texts[1::4][:count]) for run in (floats, int8))
    )
    f1 = 200 * len(wanted & found) / (len(wanted) + len(found))
    print(f"int8: F1 {f1:.1f} against float's {len(wanted)} entities")


def detr(repository, graph, path, count=20):
    from PIL import Image

    samples = open_data(path, graph)
    pictures = [Image.open(file).convert("RGB") for file in samples.source.values[:3]]
    pictures[0] = pictures[0].resize((400, 300))
    detect = pipeline("object-detection", repository)
    theirs = flat(sorted(detect(x), key=lambda box: -box["score"]) for x in pictures)
    ours = flat(quaver.Detector(graph)(pictures))
    same_fields(ours, theirs, "label")
    corners = [list(x["box"].values()) for x in theirs]
    same("corners, cut to whole pixels,", np.trunc([list(x.box) for x in ours]), corners)
    int8 = int8_of(graph, "detr", samples.select(range(8)))
    report = evaluate(int8, samples.select(range(8, len(samples))[:count]), graph, batch=1)
    print(f"int8 keeps {report.boxes_kept}% of float's {report.float_boxes} boxes")
    print(f"and adds {report.boxes_added}, in {report.samples} pictures")


MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", minilm),
    "ms-marco": ("cross-encoder/ms-marco-MiniLM-L6-v2", ms_marco),
    "sst2": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", sst2),
    "ner": ("dslim/bert-base-NER", ner),
    "vit": ("google/vit-base-patch16-224", vit),
    "detr": ("facebook/detr-resnet-50", detr),
}


def main(
    name: Annotated[str, typer.Argument(help=", ".join(MODELS))],
    data: Path,
    count: Annotated[int | None, typer.Option(help="How many samples to score.")] = None,
):
    if name not in MODELS:
        raise quaver.QuaverError(f"choose from {', '.join(MODELS)}")
    repository, measure = MODELS[name]
    measure(repository, quaver.load(f"hf:{repository}"), data, *([count] if count else []))


if __name__ == "__main__":
    run_script(main)
