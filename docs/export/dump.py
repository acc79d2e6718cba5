"""Exports a model to ONNX, and dumps its attention and logits from PyTorch and from ONNX Runtime.

Needs torch, transformers, onnxscript and onnxruntime. The models, distilgpt2 and ViT, are Apache-2.0.
"""

import argparse
import tempfile
from pathlib import Path

import onnxruntime
import torch
import transformers
from safetensors.torch import save_file

TEXTS = ["Each row of attention scores becomes a distribution over the keys before it", "Short prompts are padded"]
FAULTS = {
    "unmasked": "the export was traced without the padding mask",
    "rescaled": "the scale was folded into the weights, and applied again",
    "minus-inf": "masked scores are filled with -inf instead of the lowest float",
}
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


class Dumping(torch.nn.Module):
    """The model, with each layer's scores and probabilities as outputs beside its logits."""

    def __init__(self, loader, name, dtype):
        super().__init__()
        transformers.AttentionInterface.register("dumping", self.attention)
        self.model = loader.from_pretrained(name, attn_implementation="dumping", dtype=dtype)
        self.fault = None
        self.eval()

    def attention(self, module, query, key, value, attention_mask, mask=None, found=None, **_):
        scores = query @ key.transpose(-1, -2)
        z = scores * query.shape[-1] ** (-1 if self.fault == "rescaled" else -0.5)
        if mask is not None:
            kept = torch.ones(z.shape[-2:], dtype=torch.bool).tril()
            if self.fault != "unmasked":
                kept = kept & mask.bool()[:, None, None, :]
            z = z.masked_fill(~kept, -torch.inf if self.fault == "minus-inf" else torch.finfo(z.dtype).min)
        probabilities, layer = z.softmax(-1), len(found) // 2
        found |= {f"layer{layer}.scores": scores, f"layer{layer}.probs": probabilities}
        return (probabilities @ value).transpose(1, 2), probabilities

    def forward(self, values, mask=None):
        found = {}
        text = {} if mask is None else {"position_ids": (mask.cumsum(-1) - 1).clamp(min=0), "use_cache": False}
        logits = self.model(values, mask=mask, found=found, **text).logits
        return found | {"logits": logits}


def text_model(dtype):
    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left", pad_token="<|endoftext|>")
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    inputs = {"values": batch["input_ids"], "mask": batch["attention_mask"]}
    return Dumping(transformers.AutoModelForCausalLM, name, dtype), inputs


def vision_model(dtype):
    coarse = torch.rand(1, 3, 14, 14, generator=torch.Generator().manual_seed(0)) * 2 - 1
    inputs = {"values": torch.nn.functional.interpolate(coarse, 224, mode="bilinear").to(dtype)}
    return Dumping(transformers.AutoModelForImageClassification, "google/vit-base-patch16-224", dtype), inputs


def through_onnx(model, inputs, names):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        torch.onnx.export(model, kwargs=inputs, f=path, output_names=names, verbose=False)
        session = onnxruntime.InferenceSession(path)
        results = session.run(names, {one.name: inputs[one.name].numpy() for one in session.get_inputs()})
    return dict(zip(names, map(torch.from_numpy, results), strict=True))


def save(tensors, inputs, path):
    mask = {"mask": inputs["mask"]} if "mask" in inputs else {}
    save_file({name: tensor.contiguous() for name, tensor in (tensors | mask).items()}, path)
    print(path)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", choices=["text", "vision"])
parser.add_argument("dtype", choices=DTYPES)
parser.add_argument("--fault", choices=FAULTS, help="; ".join(map(": ".join, FAULTS.items())))
wanted = parser.parse_args()

model, inputs = (text_model if wanted.model == "text" else vision_model)(DTYPES[wanted.dtype])
with torch.no_grad():
    right = model(**inputs)
    if not wanted.fault:
        save(right, inputs, f"{wanted.model}-{wanted.dtype}-torch.safetensors")
    model.fault = wanted.fault
    if wanted.dtype != "bf16":  # ONNX Runtime's CPU provider has no bf16 matrix product
        exported = through_onnx(model, inputs, list(right))
        save(exported, inputs, f"{wanted.model}-{wanted.dtype}-{wanted.fault or 'onnx'}.safetensors")
