"""The work of `audit`: from the model's sites to their records."""

import re
import shlex
from typing import Any

import numpy as np
import safetensors.numpy

from softmaxkit import backends, dtypes
from softmaxkit.dtypes import Array
from softmaxkit.errors import InputError
from softmaxkit.models import inputs, pairing
from softmaxkit.models.auditing import Audit, Unchecked
from softmaxkit.models.calls import ATTENTION, Call
from softmaxkit.models.graph import Graph
from softmaxkit.models.sites import Site
from softmaxkit.quantised import Quantised
from softmaxkit.sources import everything
from softmaxkit.streaming import Progress
from softmaxkit.verify.records import Verdict
from softmaxkit.verify.wording import counted
from softmaxkit_cli.errors import CommandError, describe, naming
from softmaxkit_cli.formats.files import Files
from softmaxkit_cli.formats.ledger import Ledger
from softmaxkit_cli.formats.names import TensorName
from softmaxkit_cli.jobs import verdicts
from softmaxkit_cli.jobs.audit_settings import AuditSettings
from softmaxkit_cli.jobs.repro import check_words
from softmaxkit_cli.records import Record

JOBS, INPUTS = "jobs.txt", "inputs.safetensors"
NOT_COMPARED = "not compared"  # The status of a site that the source doesn't vouch for.


def audited(job: AuditSettings, files: Files, progress: Progress, true_drops: bool = False) -> Record:
    """`true_drops` says how masks are made up."""
    assert job.engine is not None
    page, graph = verdicts.Page(job.report), Graph(job.model)
    source = _Source(files, job.against) if job.against else None
    feeds = _feeds(job, files, graph, source, true_drops)
    may_invert = not (true_drops or job.inputs or source) and any(map(inputs.is_mask, feeds))
    audit, saved = Audit(graph, feeds, job.engine, job.limits), _Saved(job, files, feeds) if job.save else None
    tensors: list[Record] = []
    for done, (site, call) in enumerate(audit.calls(), 1):
        if may_invert and call.has_empty_item:
            files.note("the masks were made with true for padding, since the other way left a sequence empty")
            return audited(job, files, progress, true_drops=True)
        try:
            verdict, more = call.check().verdict(job.limits, with_maps=page.wants_maps), {}
        except InputError as error:
            audit.unchecked.append(Unchecked(site.name, call.kind, describe(error)))
            continue
        is_compared = False
        if source:
            is_compared, parting = source.compare(site, call, verdict, job, page.wants_maps)
            if parting:
                verdict, more = parting.verdict, {"source": parting.source, "earlier": parting.earlier}
        page.offer(len(tensors), verdict)
        tensors.append(_described(site, call, verdict, **more))
        if source and verdict and not is_compared:
            tensors[-1] |= {"status": NOT_COMPARED, "summary": "It is right for its own input, but wasn't compared."}
        if saved:
            saved.add(site, call)
        progress(done / len(audit.sites))
    if not tensors:
        raise CommandError(_nothing_checked(job, audit))
    record = _overall(tensors, audit, source) | {"tensors": tensors, "left_out": [], "repro": None}
    record |= {
        "model": str(job.model),
        "backend": job.engine,
        "backend_version": backends.load(job.engine).version(),
        "compute": audit.precision,
        "inputs": {name: list(array.shape) for name, array in feeds.items()},
        "moved": audit.moved,
        "hazards": verdicts.plain(audit.hazards),
        "unchecked": verdicts.plain(audit.unchecked),
        "saved": saved.finish() if saved else None,
    }
    return page.write(job.command, record, files.notes)


def _read(files: Files, name: TensorName) -> Array:
    stored = files.tensor(name)
    return stored.read(everything(stored.shape))


def _named_in(files: Files, file: TensorName) -> dict[str, TensorName]:
    names = [file.name] if file.name else files.catalogue(file.path, raw=bool(file.dtype)).entries
    return {name: file._replace(name=name or None) for name in names}


def _is_capture(files: Files, name: TensorName) -> bool:
    return files.catalogue(name.path).metadata.get("format") == pairing.FORMAT


def _inputs_among(names: dict[str, TensorName]) -> dict[str, TensorName]:
    prefix = f"{pairing.INPUTS}."
    return {key.removeprefix(prefix): name for key, name in names.items() if key.startswith(prefix)}


class _Source:
    """A capture, and how far the export has kept to it."""

    def __init__(self, files: Files, name: TensorName) -> None:
        if not _is_capture(files, name):
            raise CommandError(f"{name} is no capture; make one with sk.capture(), and its save method")
        self.files, self.names, self.paired, self.has_parted = files, _named_in(files, name), 0, False
        self.calls = pairing.Source({key: files.tensor(one) for key, one in self.names.items()})
        self.alone: list[str] = []
        self.limit = 0.0  # the widest that a site was held to
        self.without_v = 0  # attention blocks whose source calls a plain softmax

    def compare(
        self, site: Site, call: Call, own: Verdict, job: AuditSettings, with_maps: bool
    ) -> tuple[bool, pairing.Parting | None]:
        """Return whether a site was compared with the source, and how it differs. `own` is for its own input.

        Nothing is compared after the first site that fails, since all later ones follow from it.
        """
        partner = None if self.has_parted else self.calls.partner_of(call)
        self.alone += [site.name] * (partner is None and not self.has_parted)
        self.paired += partner is not None
        if partner:
            self.limit = max(self.limit, pairing.MOST_APART[pairing.precision_between(partner[1], call)])
        self.without_v += bool(partner and call.kind == ATTENTION != partner[1].kind)
        parting = pairing.parting(*partner, call, job.limits, with_maps) if partner and own else None
        self.has_parted |= parting is not None or not own
        return partner is not None, parting

    def on_one_side(self, unchecked: int) -> str:
        """In words. A site that wasn't checked may be a call's partner."""
        lost = self.calls.unpaired if len(self.calls.unpaired) > unchecked else []
        sides = {"source has the call": lost, "export has the site": self.alone}
        return "; ".join(
            f"only the {side} {names[0]}" + f" and {len(names) - 1:,} more" * (len(names) > 1)
            for side, names in sides.items()
            if names
        )


def _feeds(
    job: AuditSettings, files: Files, graph: Graph, source: _Source | None, true_drops: bool
) -> dict[str, Array]:
    if job.inputs:
        names = _named_in(files, job.inputs)
        names = _inputs_among(names) if _is_capture(files, job.inputs) else names
    elif source:
        names = _inputs_among(source.names)
        if not names:
            raise CommandError(
                f"{job.against} holds no inputs; give the source's with --inputs, or as keywords of save"
            )
    else:
        files.note("the inputs were made up; real ones, with --inputs, show more")
        return inputs.made(graph, job.dimensions, job.seed, true_drops)
    with naming({"inputs": job.inputs or job.against}):
        return inputs.fitted(graph, {key: _read(files, name) for key, name in names.items()})


def _described(
    site: Site, call: Call, verdict: Verdict, source: str | None = None, earlier: str | None = None
) -> Record:
    """With the keys of `check`'s tensors."""
    first, observed = (call.tensors[name] for name in ("q" if call.kind == ATTENTION else "x", "observed"))
    first, observed = (one.codes if isinstance(one, Quantised) else one for one in (first, observed))
    axis = call.options.get("axis", -1)
    record = {
        "name": site.name,
        "kind": call.kind,
        "operator": site.node.op_type,
        "input": site.taps[0],
        "op": call.kind,
        "direction": "forward",
        "shape": list(first.shape),
        "axis": [axis],
        "dtype": dtypes.name_of(first.dtype),
        "out_dtype": dtypes.name_of(observed.dtype),
        "options": {name: value for name, value in call.options.items() if name not in ("axis", "out_dtype")},
        "operands": {
            name: str(list(one.shape)) for name, one in call.tensors.items() if name not in ("x", "q", "observed")
        },
        "observed": site.name,
        "source": source,
    }
    record |= {"scores": [*first.shape[:3], call.tensors["k"].shape[2]]} if call.kind == ATTENTION else {}
    record |= verdicts.fields_of(verdict)
    record["causes"] = [cause | {"accept_with": []} for cause in record["causes"]]  # audit has no such flags
    if source:
        why = earlier if earlier and not verdict.causes else verdict.summary.removesuffix(".")
        record["summary"] = f"It is right for its own input, but parts from the source's call {source}: {why}."
    if earlier and not verdict.causes:
        record["pattern"] = record["pattern"] | {"look_at": "the operators between the site before and this one"}
    return record


def _overall(tensors: list[Record], audit: Audit, source: _Source | None) -> Record:
    record, failing = verdicts.overall(tensors), [tensor for tensor in tensors if tensor["status"] == "fail"]
    sites, unchecked = counted(len(tensors), "site"), ""
    if audit.unchecked:
        unchecked = f"; {len(audit.unchecked):,} more could not be checked"
    if later := sum(tensor["status"] == NOT_COMPARED for tensor in tensors):
        unchecked += f"; {later:,} not compared with the source"
    if source and not source.paired and not failing:
        raise CommandError("no call of the capture has the size of any site; were both given the same inputs?")
    if source and not failing and (lone := source.on_one_side(len(audit.unchecked))):
        pattern = {"kind": "misplaced", "summary": lone, "look_at": "what was exported", "where": []}
        return record | {
            "status": "fail",
            "summary": f"{lone.capitalize()[0]}{lone[1:]}{unchecked}.",
            "pattern": pattern,
        }
    if failing:
        count = f"{len(failing):,} of {sites} fail{'s' * (len(failing) == 1)}, first {failing[0]['name']}{unchecked}"
        return record | {"summary": f"{count}. {failing[0]['summary']}"}
    worst = max(tensor["errors"]["worst_share"] for tensor in tensors)
    agree = (
        f", and {source.paired:,} agree with the source within {source.limit:.1%} of each row's norm" if source else ""
    )
    if source and source.without_v:
        agree += f" (for {source.without_v:,} only the probabilities were compared, and not V)"
    precision = f" for {audit.precision} arithmetic" if audit.precision else ""
    summary = f"{sites} checked: the worst uses {worst:.1%} of its allowance{precision}{agree}{unchecked}"
    scope = "Only softmax and attention were checked, not the other operators or the model's outputs."
    return record | {"summary": f"{summary}{verdicts.not_compared(tensors)}. {scope}"}


def _nothing_checked(job: AuditSettings, audit: Audit) -> str:
    if not audit.unchecked:
        return f"{job.model} has no softmax or attention operator, so nothing was checked"
    site, _, reason = audit.unchecked[0]
    return f"no site of {job.model} could be checked, of {len(audit.unchecked):,}; {site}: {reason}"


class _Saved:
    """`--save`. Only files that an earlier audit wrote are replaced."""

    def __init__(self, job: AuditSettings, files: Files, feeds: dict[str, Array]) -> None:
        assert job.save is not None
        self.folder, self.ledger, self.lines = job.save, Ledger(job.save, job.command), list[str]()
        self.ledger.require_own([JOBS, INPUTS])
        if not files.has_read(self.folder / INPUTS):
            self.ledger.write(INPUTS, safetensors.numpy.save(feeds))

    def add(self, site: Site, call: Call) -> None:
        name = f"{len(self.lines):03}-{re.sub(r'[^A-Za-z0-9.]+', '_', site.name).strip('_')[-80:]}.safetensors"
        self.ledger.require_own([name])
        arrays = {key: np.ascontiguousarray(getattr(one, "codes", one)) for key, one in call.tensors.items()}
        self.ledger.write(name, safetensors.numpy.save(arrays))
        names = {key: f"{name}:{key}{_coding(one)}" for key, one in call.tensors.items()}
        stated = {
            **call.options,
            "op": call.kind if call.kind != ATTENTION else None,
            "compute": call.compute,
            "atol": call.atol,
        }
        self.lines.append(shlex.join(check_words(names, {key: one for key, one in stated.items() if one is not None})))

    def finish(self) -> str:
        self.ledger.write(JOBS, "".join(f"{line}\n" for line in self.lines).encode())
        return str(self.folder / JOBS)


def _coding(tensor: Any) -> str:
    if not isinstance(tensor, Quantised):
        return ""
    scale, zero_point, dtype = tensor.coding(tensor.codes.dtype)
    return f"@{dtypes.name_of(dtype)},scale={scale!r},zero={zero_point}"
