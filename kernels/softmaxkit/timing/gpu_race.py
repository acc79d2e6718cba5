"""Times the cuda backend beside PyTorch on the same GPU. Host threads don't compete there, so one process does."""

import statistics
from collections.abc import Callable
from functools import partial

import torch

from softmaxkit.arrays import pytorch
from softmaxkit.backends.adapter import Laid, working_dtype
from softmaxkit.cuda import device, transfer
from softmaxkit.cuda.device import Tensor
from softmaxkit.cuda.launch import Launcher
from softmaxkit.dtypes import Array
from softmaxkit.errors import BackendError
from softmaxkit.problem import Arrays, Problem
from softmaxkit.streaming import Progress
from softmaxkit.timing import forms, gpu_peers
from softmaxkit.timing.accuracy import Yardstick
from softmaxkit.timing.engines import COMPILED, CUDA, GPU_PEERS
from softmaxkit.timing.gpu_clock import Clock, waited_for
from softmaxkit.timing.scoring import Entrant, Outcome, Round, Transfer, compete, require_entries
from softmaxkit.timing.workloads import Workload

TRANSFERS = 3


class GpuRace:
    """Raises BackendError unless there is a real GPU to time."""

    def __init__(self) -> None:
        _refuse_interpreter()
        self.version, self.where = device.describe(), device.current()
        self.clock = Clock(self.where)

    def run(self, workload: Workload, rounds: int, progress: Progress) -> Outcome:
        problem, arrays = workload.bound()
        require_entries(problem)
        try:
            sample = Yardstick(problem, arrays)
            ours, moving = self._enter_cuda(problem, arrays, sample)
            peers, refusals = self._enter_peers(Laid(problem, arrays, None, working_dtype(problem)), sample)
            timings, copy_speed = compete(problem, {CUDA: ours} | peers, self._copy(problem), rounds, progress)
        except torch.OutOfMemoryError as error:
            raise BackendError("the GPU ran out of memory; time a smaller tensor with --shape") from error
        return Outcome(timings, refusals, copy_speed, moving)

    def _enter_cuda(self, problem: Problem, arrays: Arrays, sample: Yardstick) -> tuple[Entrant, Transfer]:
        send, out = partial(transfer.send, problem, arrays, self.where), problem.allocate()
        tensors = send()
        run = partial(Launcher(transfer.on_device(problem)), tensors)
        _, first = waited_for(run)
        fetch = partial(transfer.fetch, problem, tensors["out"], out)
        moving = Transfer(_median_wait(send), _median_wait(fetch))
        return self._entrant(run, first, out, sample), moving

    def _enter_peers(self, laid: Laid, sample: Yardstick) -> tuple[dict[str, Entrant], dict[str, str]]:
        function, tensors = gpu_peers.eager(laid, self.where)
        entrants, refusals = {}, {}
        for engine in GPU_PEERS:
            try:
                chosen = gpu_peers.compiled(function) if engine == COMPILED else function
                entrants[engine] = self._enter_peer(partial(chosen, tensors), laid, sample)
            except RuntimeError as error:  # a peer that fails must not cost the others their figures
                refusals[engine] = "failed: " + str(error).strip().partition("\n")[0]
        return entrants, refusals

    def _enter_peer(self, run: Callable[[], Tensor], laid: Laid, sample: Yardstick) -> Entrant:
        result, first = waited_for(run)
        return self._entrant(
            run, first, laid.mended(pytorch.to_numpy("out", result)).astype(laid.problem.out_dtype), sample
        )

    def _entrant(self, run: Callable[[], object], first: float, result: Array, sample: Yardstick) -> Entrant:
        error = sample.error([result[region] for region in sample.regions])
        return Entrant("device", first, error, partial(self.clock.time_round, run))

    def _copy(self, problem: Problem) -> Round:
        """Reads and writes as many bytes as the problem does."""
        source = torch.ones(-(-forms.bytes_moved(problem) // 2), dtype=torch.uint8, device=self.where)
        return partial(self.clock.time_round, partial(torch.empty_like(source).copy_, source))


def _refuse_interpreter() -> None:
    if device.INTERPRETED:
        raise BackendError("backend cuda can't be timed in Triton's interpreter: unset TRITON_INTERPRET to use a GPU")


def _median_wait(work: Callable[[], object]) -> float:
    return statistics.median(waited_for(work)[1] for _ in range(TRANSFERS))
