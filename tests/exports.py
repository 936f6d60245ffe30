"""Model files, made by the frameworks' own exporters."""

import torch

from tests import models


def export_pair(dynamic):
    batch = torch.export.Dim("batch")
    shapes = {"left": {0: batch}, "right": {0: batch}} if dynamic else None
    example = (torch.rand(2, 4), torch.rand(2, 3))
    return torch.export.export(models.pair(), example, dynamic_shapes=shapes)


def save_pt2(folder, dynamic=False):
    torch.export.save(export_pair(dynamic), folder / "pair.pt2")
    return folder / "pair.pt2"


def save_onnx(folder, dynamic=False):
    path = folder / "pair.onnx"
    names = ["output_0", "output_1"]
    torch.onnx.export(export_pair(dynamic), f=path, output_names=names, verbose=False)
    return path


def save_tiny_bert(folder):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=50, num_hidden_layers=2, **sizes)
    transformers.BertModel(config).save_pretrained(folder / "bert")
    return folder / "bert"
