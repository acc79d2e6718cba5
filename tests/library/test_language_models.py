"""What `diff` says of a language model's logits."""

import numpy as np
import pytest
import torch

import softmaxkit as sk

RNG = np.random.default_rng(0)
A = RNG.normal(0, 3, (2, 40, 500)).astype(np.float32)
B = A + RNG.normal(0, 0.08, A.shape).astype(np.float32) + 2
TARGETS = np.where(np.arange(40) < 37, RNG.integers(500, size=(2, 40)), -100)


@pytest.mark.parametrize("max_memory", [1 << 27, 1 << 17])
def test_mean_kl_flips_and_perplexities_are_pytorchs(max_memory):
    found = sk.diff(A, B, kind="logits", targets=TARGETS, max_memory=max_memory).distributions
    a, b = (torch.tensor(side).double().log_softmax(-1) for side in (A, B))
    assert found.mean_kl == pytest.approx(float((a.exp() * (a - b)).sum(-1).mean()), 1e-9)
    losses = [torch.nn.functional.nll_loss(side.flatten(0, 1), torch.tensor(TARGETS).flatten()) for side in (a, b)]
    assert found.perplexities == pytest.approx([float(loss.exp()) for loss in losses], 1e-9)
    assert found.flipped_rows == np.count_nonzero(A.argmax(-1) != B.argmax(-1)) == len(found.flips) > 0
    assert all((flip.a, flip.b) == (A[flip.row].argmax(), B[flip.row].argmax()) for flip in found.flips)


def test_a_failure_says_which_limit_suits_unless_none_does():
    failed = sk.diff(A, B, kind="logits")
    assert not failed and sk.diff(A, B, kind="logits", **failed.accept_with)
    assert not sk.diff(A, B, kind="logits", max_mean_kl=failed.distributions.mean_kl * 0.99)
    assert sk.diff(A, B, kind="logits", **sk.diff(A, B, kind="logits", max_kl=1e-4).accept_with)
    assert not sk.diff(A, B[:, ::-1], kind="logits").accept_with
    assert not sk.diff(A, np.where(A > 11, np.nan, B), kind="logits", max_mean_kl=1)


def test_values_are_shown_as_stored_and_shifts_and_ties_are_told():
    failed = sk.diff(A, B, kind="logits")
    assert all((spot.expected, spot.observed) == (A[spot.at], B[spot.at]) for spot in failed.errors.worst)
    assert "in 80 rows, B lies up to 2." in failed.notes[0]
    tied = sk.diff([[1.0, 5.0, 4.999]], [[1.0, 5.0, 5.0]], kind="logits", max_kl=0.1)
    assert tied.distributions.tied_rows == 1 and "tie" in tied.notes[0]


@pytest.mark.parametrize("targets", [TARGETS + 500, TARGETS * 1.0, TARGETS[:, 1:]])
def test_wrong_targets_are_refused(targets):
    with pytest.raises(sk.InputError, match="targets"):
        sk.diff(A, B, kind="logits", targets=targets)
