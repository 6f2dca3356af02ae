"""The reference networks as PyTorch modules with tensors in and one tensor out."""

import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional


def exportable(repository, loader):
    """The module, example inputs by name, and a name for the output."""
    pictures = {"pixel_values": torch.zeros(2, 3, 224, 224)}
    if loader == "timm":
        weights = load_file(hf_hub_download(repository, "model.safetensors"))
        return BasicResNet(weights), pictures, "logits"
    model = getattr(transformers, loader).from_pretrained(repository, attn_implementation="eager")
    if "Image" in loader:
        return Head(model, list(pictures)), pictures, "logits"
    # Some padding, so that tracing cannot conclude that the mask does nothing.
    mask = (torch.arange(12) < torch.tensor([[12], [7]])).long()
    tokens = {"input_ids": 2000 * mask, "attention_mask": mask}
    output = "last_hidden_state" if loader == "AutoModel" else "logits"
    return Head(model, list(tokens)), tokens, output


class Head(nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors):
        result = self.model(**dict(zip(self.names, tensors)))[0]
        # Networks from TensorFlow put a background class before ImageNet's thousand.
        return result[:, 1:] if self.model.config.num_labels == 1001 else result


def _conv(inputs, outputs, size, stride):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)


class BasicBlock(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = _conv(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = _conv(outputs, outputs, 3, 1), nn.BatchNorm2d(outputs)
        shortcut = [_conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)]
        self.downsample = nn.Sequential(*shortcut if stride > 1 else [])

    def forward(self, x):
        inner = self.bn1(self.conv1(x)).relu()
        return (self.bn2(self.conv2(inner)) + self.downsample(x)).relu()


class BasicResNet(nn.Module):
    """ResNet-18 or 34, with as many blocks as timm's weights have."""

    def __init__(self, weights):
        super().__init__()
        self.conv1, self.bn1, self.fc = _conv(3, 64, 7, 2), nn.BatchNorm2d(64), nn.Linear(512, 1000)
        for stage, (inputs, width) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
            depth = len(
                {name.split(".")[1] for name in weights if name.startswith(f"layer{stage}")}
            )
            blocks = (BasicBlock(width if index else inputs, width) for index in range(depth))
            self.add_module(f"layer{stage}", nn.Sequential(*blocks))
        self.load_state_dict(weights)

    def forward(self, x):
        x = functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(functional.adaptive_avg_pool2d(x, 1).flatten(1))
