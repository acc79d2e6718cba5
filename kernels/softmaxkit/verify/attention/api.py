"""`check_attention`, on arrays and tensors."""

from typing import Any, Literal

from softmaxkit import signatures
from softmaxkit.errors import InputError
from softmaxkit.operands import BROADCASTING
from softmaxkit.options import Options
from softmaxkit.streaming import DEFAULT_BUDGET
from softmaxkit.verify.arguments import compute_name, limits_of, operands_of, source_of
from softmaxkit.verify.attention.checking import KEYWORDS, AttentionCheck
from softmaxkit.verify.attention.heads import Order, Packing
from softmaxkit.verify.records import Verdict
from softmaxkit.verify.tolerance import Compute, EmptyPolicy, Tolerance


@signatures.taking([*(one for one in signatures.problem_keywords() if one.name in KEYWORDS), signatures.THREADS])
def check_attention(
    q: Any,
    k: Any,
    v: Any,
    observed: Any,
    *,
    lse: Any = None,
    order: Order = "bhsd",
    heads: int | None = None,
    kv_heads: int | None = None,
    scale: float | None = None,
    lse_base: Literal["e", "2", 2] = "e",
    compute: Compute | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    empty_rows: EmptyPolicy | None = None,
    rows: Any = None,
    max_memory: int = DEFAULT_BUDGET,
    **keywords: Any,
) -> Verdict:
    """Is `observed` softmax(scale q k^T) v, within what rounding explains? If not, `.causes` says why.

    lse: the kernel's log-sum-exp for each query, to check as well. `lse_base` is that of its logarithm.
    order: of four axes. Three are [B,S,H*D], and need `heads`.
    kv_heads: of packed k and v, if their width doesn't show it. Query head h reads key head h // (heads / kv_heads).
    scale: by default, 1 / sqrt(D).
    The other keywords are `check`'s. Their tensors are laid on the scores, [B,H,Q,K].
    """
    limits = limits_of(max_memory, keywords.pop("threads", None))
    if unknown := sorted(keywords.keys() - KEYWORDS):
        raise InputError(f"check_attention has no keyword {unknown[0]}; a problem is stated by {', '.join(KEYWORDS)}")
    given = {"q": q, "k": k, "v": v, "observed": observed} | {"lse": lse, "rows": rows}
    tensors = {
        name: source_of(name, one) for name, one in given.items() if one is not None or name not in ("lse", "rows")
    }
    tensors |= operands_of({name: keywords.pop(name, None) for name in BROADCASTING})
    packing = Packing(order, heads, kv_heads, "2" if lse_base == 2 else lse_base)
    tolerance = Tolerance(compute_name(compute), rtol, atol, empty_rows)
    return AttentionCheck(Options(**keywords), tensors, packing, scale, tolerance).verdict(limits)
