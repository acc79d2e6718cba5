"""Completes the rows of a sample with their outputs, allowances and values."""

from dataclasses import dataclass, field, fields, replace

import numpy as np

from softmaxkit.verify.attention.heads import rows_of
from softmaxkit.verify.attention.recovering import recovered
from softmaxkit.verify.attention.sample import AttentionOrigin, AttentionSample, Mixer
from softmaxkit.verify.diagnosis.causes.sample import Sample


@dataclass(frozen=True, kw_only=True)
class ReadingOrigin(AttentionOrigin):
    mixers: dict[tuple[int, int], Mixer] = field(default_factory=dict)  # by batch and key head

    def completed(self, sample: Sample) -> Sample:
        regions = [tuple(slice(at, at + 1) for at in first[:3]) for first in sample.firsts.tolist()]
        outputs = [rows_of(self.walk.observed, *region) for region in regions]
        allowed = [self.walk.right(region, output).allowed for region, output in zip(regions, outputs, strict=True)]
        rows = AttentionSample(
            **{one.name: getattr(sample, one.name) for one in fields(sample)},
            output=np.vstack([output[0, 0] for output in outputs]),
            allowed=np.vstack([one[0, 0] for one in allowed]),
            stated=sample.right,
            mixers=np.array([self.mixer(batch, head // self.walk.heads.group) for batch, head in sample.firsts[:, :2]]),
        )
        return replace(rows, observed=recovered(rows))

    def mixer(self, batch: int, head: int) -> Mixer:
        if (batch, head) not in self.mixers:
            v = self.walk.heads.v
            region = (slice(batch, batch + 1), slice(head, head + 1), slice(0, v.shape[2]), slice(0, v.shape[3]))
            self.mixers[batch, head] = Mixer(v.read(region)[0, 0])
        return self.mixers[batch, head]
