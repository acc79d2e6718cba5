"""Faults with the keys that are there only to fill a batch or a cache."""

import numpy as np

from softmaxkit.verify.attention.sample import AttentionSample
from softmaxkit.verify.diagnosis.causes.masking import NAMES
from softmaxkit.verify.diagnosis.causes.replay import Replay, Replays


def nan_in_padding(sample: AttentionSample) -> Replays:
    """The second sign is that every row with NaN has some among its dropped keys. Which blocks are read is unknown."""
    in_values = np.array([mixer.spoilt for mixer in sample.mixers])
    spoilt = sample.spoilt & sample.failing & ~sample.empty[:, 0]
    for name, places in (("v", in_values), ("k", ~np.isfinite(sample.wide("x")))):
        if spoilt.any() and (places & ~sample.kept).any(1)[spoilt].all():
            summary = f"let NaN or infinity in the dropped keys of {name} reach the output"
            yield Replay(sample, summary, {"tensor": name}, expected=sample.spoilt_in(spoilt))


def padding_side(sample: AttentionSample) -> Replays:
    for name in sorted(sample.keeps.keys() & sample.origin.sources.keys()):
        source, kept = sample.origin.sources[name], sample.keeps[name]
        if name == "lengths" or source.shape[2] == 1:
            side = "left" if kept[:, 0].all() else "right"
            summary = f"kept as many keys as {NAMES[name]} says, but took the padding to be on the {side}"
            yield Replay(sample.keeping(**{name: kept[:, ::-1]}), summary, {"side": side})


def wrong_length(sample: AttentionSample) -> Replays:
    for step in (1, -1) if "lengths" in sample.keeps else ():
        kept = sample.columns < sample.keeps["lengths"].sum(1, keepdims=True) + step
        summary = f"kept one key {'more' if step > 0 else 'fewer'} than the lengths say"
        yield Replay(sample.keeping(lengths=kept), summary, {"keys": step})
