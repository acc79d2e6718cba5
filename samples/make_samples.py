"""Makes the samples from distilgpt2 (Apache-2.0, by Hugging Face). Needs torch and transformers."""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
TEXTS = [
    "Each row of attention scores becomes a distribution over the keys that came before it in the text",
    "Short prompts are padded on the left",
]
LAYERS = (0, 5)
FOLDER = Path(__file__).parent

tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
tokenizer.pad_token = tokenizer.eos_token
batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
mask = batch["attention_mask"]
kept = mask.bool()[:, None, None, :] & torch.ones(mask.shape[1], mask.shape[1], dtype=torch.bool).tril()
captured = {}


def recording_attention(module, query, key, value, attention_mask, **_):
    """The model's eager attention, keeping the unscaled scores and the probabilities."""
    scores = query @ key.transpose(-1, -2)
    probabilities = (scores * 0.125).masked_fill(~kept, torch.finfo(scores.dtype).min).softmax(-1)
    probabilities.retain_grad()
    captured[module.layer_idx] = scores, probabilities
    return (probabilities @ value).transpose(1, 2), probabilities


AttentionInterface.register("recording", recording_attention)
model = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="recording").eval()
positions = (mask.cumsum(-1) - 1).clamp(min=0)
labels = batch["input_ids"].masked_fill((mask == 0) | (mask.cumsum(-1) == 1), -100)
result = model(**batch, position_ids=positions, labels=labels)
result.loss.backward()

tensors = {}
for layer in LAYERS:
    scores, probabilities = captured[layer]
    for name, tensor in {"scores": scores, "probs": probabilities, "grad": probabilities.grad}.items():
        tensors[f"layer{layer}.{name}"] = tensor.detach().contiguous()
save_file(tensors, FOLDER / "attention.safetensors", {"model": MODEL, "scale": "0.125"})
np.save(FOLDER / "mask.npy", mask.numpy())
np.save(FOLDER / "logits.npy", result.logits[:, -1].detach().contiguous().numpy())
