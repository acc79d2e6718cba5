"""A thread pool that lives in generated code, so that handing work over takes well under a microsecond.

Workers spin briefly after a job and then sleep on a lock. A job is open to whoever arrives: the caller
starts at once, takes over the work of any worker that is late, and waits only for those that joined.
The locks and threads are CPython's own portable ones, which don't need the GIL.
Where PyTorch is loaded, a job runs on its OpenMP threads instead, with the same split of the work.
"""

import ctypes
import sys
import threading
from collections.abc import Callable
from functools import cache

import numpy as np

from softmaxkit import system
from softmaxkit.jit import compiler, openmp
from softmaxkit.jit.builder import INDEX, POINTER, VOID, Function, Term, Type, Value, Variable, minimum
from softmaxkit.jit.target import LINE_BYTES, Target
from softmaxkit.tracing import value_of

MOST_THREADS = 256
SCRATCH_BYTES = 9 << 20  # per thread; only the part that a kernel uses is ever resident
IDLE_SPINS = 4000  # about 0.1 ms
NAP_MICROSECONDS = 20

# A frame is the block of 8-byte numbers that a kernel is called with. It starts with these.
CALL_FIELDS = ("first", "last", "threads", "stage", "stages", "shared", "fresh")

# Byte offsets in the pool. Words that different threads write lie on different lines.
BUSY, STATE, KERNEL, FRAME, WAIT, SIGNAL, NAP_LOCK, SEATS = 0, 128, 136, 144, 256, 264, 272, 384
PARALLEL, THREAD_NUMBER, TEAM_SIZE, MEMBER = 280, 288, 296, 304  # The functions that run a job on OpenMP's threads.
# Byte offsets in a thread's seat.
NEXT, END, ASLEEP, LOCK, SCRATCH, NUMBER, SEAT_BYTES = 0, 8, 64, 72, 80, 88, 128
# The state word counts the workers inside, then says whether the job is open, and then counts jobs.
OPEN, JOB = 1 << 15, 1 << 16

KernelType = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)


class Claims:
    """In a kernel: hands out the numbers from `first` to `last`, from this thread's own range and then from others'."""

    def __init__(self, code: Function, field: Callable[[str], Value]) -> None:
        self.code, self.field, (_, _, self.seats, self.thread) = code, field, code.arguments
        self.next, self.end, self.visited = (Variable(field(name)) for name in ("first", "last", "threads"))
        with code.when(self.seats.view("i64").differs(0)):
            self.end.set(field("first"))
            self.visited.set(0)

    def take(self) -> tuple[Value, Value]:
        """Whether there is a number left, and that number."""
        threads, claim = self.field("threads"), self.field("claim")
        with self.code.repeat() as require:
            require((self.next.get() >= self.end.get()) & (self.visited.get() < threads))
            seat = self.seats + (self.thread + self.visited.get()) % threads * SEAT_BYTES
            self.next.set(_atomic("add", seat + NEXT, claim))
            self.end.set(minimum(self.next.get() + claim, (seat + END).load(INDEX)))
            self.visited.set(self.visited.get() + (self.next.get() >= self.end.get()).cast("i64", signed=False))
        number = self.next.get()
        self.next.set(number + 1)
        return number < self.end.get(), number


def _atomic(operation: str, address: Value, operand: Term) -> Value:
    return address.code.emit(INDEX, f"atomicrmw {operation} {address}, {address.code.value(operand)} seq_cst")


def _observe(address: Value) -> Value:
    return address.code.emit(INDEX, f"load atomic i64, {address} seq_cst, align 8")


def _relax(code: Function, target: Target) -> None:
    if target.is_x86:
        code.call(VOID, "llvm.x86.sse2.pause")
    elif target.level == "NEON":
        code.call(VOID, "llvm.aarch64.isb", code.value(15, Type("i32")))


def _wait(pool: Value, lock: Value, microseconds: int) -> None:
    code = pool.code
    arguments = lock.load(POINTER), code.value(microseconds), code.value(0, Type("i32"))
    code.call(Type("i32"), (pool + WAIT).load(POINTER), *arguments)


def _frame_field(frame: Value, name: str) -> Value:
    return (frame + 8 * CALL_FIELDS.index(name)).load(INDEX)


def generate_launch(settings: None, target: Target) -> Function:
    """Runs the frame's `stages` from its `stage` on, which it changes. Odd ones are for one thread."""
    code = Function("launch", POINTER, POINTER, POINTER, POINTER)
    frame, scratch, pool, kernel = code.arguments

    def alone() -> None:
        code.call(VOID, kernel, frame, scratch, Value(code, POINTER, "null"), code.value(0))

    def on_own_threads() -> None:
        _open_job(pool, frame)
        code.call(VOID, kernel, frame, scratch, pool + SEATS, code.value(0))
        _close_job(pool, target)

    def on_openmp_threads() -> None:
        # Asking for the usual team, even if the job needs fewer, saves OpenMP from ending and starting threads.
        usual = code.value(0, Type("i32"))
        (pool + SEATS + SCRATCH).store(scratch)
        code.call(VOID, (pool + PARALLEL).load(POINTER), (pool + MEMBER).load(POINTER), pool, usual, usual)

    def together() -> None:
        _share_out(pool, kernel, frame)
        team = Variable(code.value(0))
        with code.when(_observe(pool + PARALLEL).differs(0)):
            team.set(code.call(Type("i32"), (pool + TEAM_SIZE).load(POINTER)).cast("i64"))
        code.either(_frame_field(frame, "threads") <= team.get(), on_openmp_threads, on_own_threads)

    has_pool, first = _atomic("xchg", pool + BUSY, 1).equals(0), _frame_field(frame, "stage")
    with code.loop(first, first + _frame_field(frame, "stages")) as stage:
        (frame + 8 * CALL_FIELDS.index("stage")).store(stage)
        code.either(has_pool & (stage % 2).equals(0), together, alone)
    with code.when(has_pool):
        _atomic("xchg", pool + BUSY, 0)
    return code


def generate_member(settings: None, target: Target) -> Function:
    """Generate what each thread of an OpenMP team does with the pool's job."""
    code = Function("member", POINTER)
    (pool,) = code.arguments
    thread = code.call(Type("i32"), (pool + THREAD_NUMBER).load(POINTER)).cast("i64")
    with code.when(thread < _frame_field((pool + FRAME).load(POINTER), "threads")):
        _take_part(pool, thread)
    return code


def _take_part(pool: Value, thread: Value) -> None:
    scratch = (pool + SEATS + thread * SEAT_BYTES + SCRATCH).load(POINTER)
    pool.code.call(VOID, (pool + KERNEL).load(POINTER), (pool + FRAME).load(POINTER), scratch, pool + SEATS, thread)


def _share_out(pool: Value, kernel: Value, frame: Value) -> None:
    """Give each thread an equal range, in order, as PyTorch does: it then finds its rows in its own cache."""
    code = pool.code
    first, last, threads = (_frame_field(frame, name) for name in ("first", "last", "threads"))
    with code.loop(0, threads) as thread:
        seat = pool + SEATS + thread * SEAT_BYTES
        (seat + NEXT).store(first + (last - first) * thread // threads)
        (seat + END).store(first + (last - first) * (thread + 1) // threads)
    (pool + KERNEL).store(kernel)
    (pool + FRAME).store(frame)


def _open_job(pool: Value, frame: Value) -> None:
    code = pool.code
    _atomic("add", pool + STATE, JOB + OPEN)
    with code.loop(1, _frame_field(frame, "threads")) as thread:
        seat = pool + SEATS + thread * SEAT_BYTES
        with code.when(_atomic("xchg", seat + ASLEEP, 0).differs(0)):
            code.call(VOID, (pool + SIGNAL).load(POINTER), (seat + LOCK).load(POINTER))


def _close_job(pool: Value, target: Target) -> None:
    """A worker that is slow to leave may have lost its core: napping gives it this one."""
    code = pool.code
    _atomic("sub", pool + STATE, OPEN)
    spins = Variable(code.value(0))
    with code.repeat() as require:
        require((_observe(pool + STATE) % OPEN).differs(0))
        spins.set(spins.get() + 1)
        code.either(
            spins.get() < IDLE_SPINS,
            lambda: _relax(code, target),
            lambda: _wait(pool, pool + NAP_LOCK, NAP_MICROSECONDS),
        )


def generate_worker(settings: None, target: Target) -> Function:
    code = Function("worker", POINTER)
    (seat,) = code.arguments
    thread = (seat + NUMBER).load(INDEX)
    pool = seat + -(thread * SEAT_BYTES + SEATS)
    seen, spins = Variable(code.value(0)), Variable(code.value(0))

    def is_new(state: Value) -> Value:
        return (state & OPEN).differs(0) & (state // JOB).differs(seen.get())

    def join() -> None:
        outcome = code.emit(VOID, f"cmpxchg {pool + STATE}, {state}, {state + 1} seq_cst seq_cst")
        with code.when(code.emit(Type("i1"), f"extractvalue {{i64, i1}} {outcome.name}, 1")):
            seen.set(state // JOB)
            with code.when(thread < _frame_field((pool + FRAME).load(POINTER), "threads")):
                _take_part(pool, thread)
                spins.set(0)
            _atomic("sub", pool + STATE, 1)

    def idle() -> None:
        _relax(code, target)
        spins.set(spins.get() + 1)
        with code.when(spins.get() > IDLE_SPINS):
            spins.set(0)
            _atomic("xchg", seat + ASLEEP, 1)
            # A job that opened just now may have missed the flag. Whoever clears it decides on a signal.
            sleeps = Variable(code.value(1, Type("i1")))
            with code.when(is_new(_observe(pool + STATE))):
                sleeps.set(_atomic("xchg", seat + ASLEEP, 0).equals(0))
            with code.when(sleeps.get()):
                _wait(pool, seat + LOCK, -1)

    with code.repeat():
        state = _observe(pool + STATE)
        code.either(is_new(state), join, idle)
    return code


def _aligned_memory(size: int) -> tuple[object, int]:
    """Memory's owner, and its address."""
    owner = np.empty(size + LINE_BYTES, np.uint8)
    return owner, owner.ctypes.data + -owner.ctypes.data % LINE_BYTES


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.memory = _aligned_memory(SCRATCH_BYTES)


scratch = _Scratch()


def _python(name: str, result: type | None, *parameters: type) -> Callable[..., int]:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


class Pool:
    def __init__(self) -> None:
        size = SEATS + MOST_THREADS * SEAT_BYTES
        owner, self.address = _aligned_memory(size)
        compiler.immortal(owner)
        ctypes.memset(self.address, 0, size)
        self.launcher = compiler.load(generate_launch, None)
        self._threads, self._growing, self.has_seen_torch = 1, threading.Lock(), False
        for offset, name in ((WAIT, "PyThread_acquire_lock_timed"), (SIGNAL, "PyThread_release_lock")):
            self._set(offset, ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0)
        self._set(NAP_LOCK, _held_lock())

    def use_openmp(self) -> None:
        """Run all later jobs on PyTorch's OpenMP threads, if it has any."""
        self.has_seen_torch = True
        if not (runtime := openmp.runtime_of_torch()):
            return
        self._set(MEMBER, compiler.load(generate_member, None))
        self._set(THREAD_NUMBER, runtime.omp_get_thread_num)
        self._set(TEAM_SIZE, runtime.omp_get_max_threads)
        self._set(PARALLEL, runtime.GOMP_parallel)  # This comes last, since another thread may be launching a job.

    def require(self, threads: int) -> None:
        while threads > self._threads:
            self._grow(value_of(threads))

    def _set(self, offset: int, value: int) -> None:
        ctypes.c_uint64.from_address(self.address + offset).value = value

    def _grow(self, threads: int) -> None:
        """If the system refuses a thread, the others take over its work."""
        start = _python("PyThread_start_new_thread", ctypes.c_ulong, ctypes.c_void_p, ctypes.c_void_p)
        with self._growing:
            for thread in range(self._threads, threads):
                seat = SEATS + thread * SEAT_BYTES
                owner, address = _aligned_memory(SCRATCH_BYTES)
                compiler.immortal(owner)
                for offset, value in ((SCRATCH, address), (LOCK, _held_lock()), (NUMBER, thread)):
                    self._set(seat + offset, value)
                start(compiler.load(generate_worker, None), self.address + seat)
                self._threads = thread + 1


def _held_lock() -> int:
    lock = _python("PyThread_allocate_lock", ctypes.c_void_p)()
    _python("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(lock, 0)
    return lock


shared = cache(Pool)
system.after_fork(shared.cache_clear)  # a child has none of the workers


def notice_torch() -> None:
    """Call this before a job: PyTorch may have been imported since the last one."""
    if "torch._C" in sys.modules and not shared().has_seen_torch:
        shared().use_openmp()


def entry_for(kernel: int, threads: int) -> tuple[int, int, int]:
    """The function to call on a frame and the scratch memory, and its last two arguments.

    With several threads it is the pool's, which works alone while another caller has the pool.
    """
    if threads == 1:
        return kernel, 0, 0
    notice_torch()
    shared().require(threads)
    return shared().launcher, shared().address, kernel


def launch(kernel: int, frame: bytes, threads: int) -> None:
    function, *arguments = entry_for(kernel, threads)
    _owner, address = scratch.memory  # held here: a daemon thread loses its own values at exit, even in mid-kernel
    _callable(function)(frame, address, *arguments)


_callable = cache(KernelType)
