"""`audit`, on small models with each kind of site and fault."""

import importlib.util
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import softmaxkit as sk
from softmaxkit.models import engines, pairing
from softmaxkit.models.calls import Call
from softmaxkit.sources import InMemory
from support.backends import require
from support.graphs import F32, block, graph, microsoft, node, save

RNG = np.random.default_rng(0)
X = RNG.normal(size=(2, 3, 9, 8)).astype(F32)
KEPT = np.arange(9) < np.array([9, 6]).reshape(2, 1, 1, 1)
INPUTS = {"x": X, "addend": np.where(KEPT, 0, -1e9).astype(F32)}
SCALE = {"scale": F32(0.3)}


@pytest.fixture(autouse=True)
def engine(request):
    """ONNX Runtime is the default, and the one that keeps f32 on every CPU. Tests that name OpenVINO need only that."""
    require("openvino" if "openvino" in request.node.name else "onnxruntime")


def normal(*shape):
    return RNG.normal(size=shape).astype(F32)


def audit(command, *words):
    record = command("audit", "model.onnx", "--inputs", "inputs.npz", "--json", *words).record
    assert not record["error"], record["error"]
    return record


def kinds(record):
    return [(tensor["kind"], tensor["status"]) for tensor in record["tensors"]]


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_blocks_and_plain_softmaxes_pass_and_can_be_checked_again(command, backend):
    layers = [one for number in range(10) for one in block(f"h{number}", f"h{number + 1}")]
    ends = (
        node("Identity", ["x"], ["h0"]),
        node("LogSoftmax", ["x"], ["log"], axis=1),
        node("Identity", ["h10"], ["y"]),
    )
    save([ends[0], *layers, *ends[1:]], INPUTS, SCALE, outputs=("y", "log"))
    before = Path("model.onnx").read_bytes()
    record = audit(command, "--backend", backend, "--save", "kept", "--report", "page.html")
    assert kinds(record) == [("attention", "pass")] * 10 + [("log-softmax", "pass")]
    assert record["tensors"][0]["options"]["scale"] == pytest.approx(0.3) and "mask" in record["tensors"][0]["operands"]
    assert record["moved"] < 0.05 and not record["hazards"] and Path("model.onnx").read_bytes() == before
    assert command("batch", "kept/jobs.txt", "-o", "results.jsonl").status == 0
    assert "to h1" in Path("page.html").read_text() and "to h1" in command("audit", "model.onnx", "-v").out


def test_an_engines_fault_is_named_at_its_site(command, monkeypatch):
    def faulty(*arguments):
        ran = right(*arguments)
        return ran._replace(tensors=ran.tensors | {"y": ran.tensors["y"] * F32(0.9)})

    right = engines.run
    monkeypatch.setattr(engines, "run", faulty)
    save([*block(y="h"), *block("h")], INPUTS, SCALE)
    record = audit(command)
    assert (
        kinds(record) == [("attention", "pass"), ("attention", "fail")] and record["causes"][0]["id"] == "scaled-result"
    )


def test_a_site_that_the_engine_cannot_tap_is_listed(command, monkeypatch):
    def fragile(engine, model, feeds, taps, threads):
        if "h.k" in taps:
            raise sk.BackendError("it crashed")
        return right(engine, model, feeds, taps, threads)

    right = engines.run
    monkeypatch.setattr(engines, "run", fragile)
    save([*block(y="h"), *block("h")], INPUTS, SCALE)
    record = audit(command)
    assert kinds(record) == [("attention", "pass")] and "it crashed" in record["unchecked"][0]["reason"]


def operators():
    x, lengths = normal(2, 5, 32), np.array([5, 3], np.int32)
    weights = {"w": normal(32, 96) / 4, "b": normal(96)}
    yield (
        "Attention",
        [microsoft("Attention", ["x", "w", "b", "n"], num_heads=4, unidirectional=1)],
        {"x": x, "n": lengths},
        weights,
    )
    given = {
        "x": x,
        "k": normal(2, 7, 32),
        "v": normal(2, 7, 32),
        "m": np.tri(2, 7, 4, np.int32),
        "added": normal(1, 4, 5, 7),
    }
    yield (
        "MultiHeadAttention",
        [microsoft("MultiHeadAttention", ["x", "k", "v", "b", "m", "added"], num_heads=4)],
        given,
        weights,
    )
    for new, past in ((5, 0), (1, 6)):
        cache = {name: normal(2, 2, past, 16) for name in ("old k", "old v")}
        given = {"q": normal(2, new, 64), "k": normal(2, new, 32), "v": normal(2, new, 32)} | cache
        given |= {"last": np.array([new + past - 1, new + past - 3], np.int32), "total": np.array(new + past, np.int32)}
        angles = normal(16, 8)
        settings = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "local_window_size": 3, "softcap": 4.0}
        grouped = microsoft("GroupQueryAttention", [*given, "cos", "sin"], ["y", "all k", "all v"], **settings)
        yield f"GroupQueryAttention after {past}", [grouped], given, {"cos": np.cos(angles), "sin": np.sin(angles)}
    codes = {"x": RNG.integers(0, 256, (6, 20)).astype(np.uint8)}
    coding = {"s": F32(0.05), "z": np.uint8(9), "t": F32(1 / 256), "u": np.uint8(0)}
    yield "QLinearSoftmax", [microsoft("QLinearSoftmax", ["x", *coding], axis=-1, opset=13)], codes, coding
    nodes = [
        node("DequantizeLinear", ["x", "s", "z"], ["a"]),
        node("Softmax", ["a"], ["p"]),
        node("QuantizeLinear", ["p", "t", "u"], ["y"]),
    ]
    yield "between codes", nodes, codes, coding
    yield (
        "f16",
        block(),
        {"x": X.astype(np.float16), "addend": np.where(KEPT, 0, -65504).astype(np.float16)},
        {"scale": np.float16(0.3)},
    )


@pytest.mark.parametrize("operator", list(operators()), ids=lambda operator: operator[0])
def test_each_operator_is_read_rightly(command, operator):
    save(*operator[1:])
    record = audit(command, "--save", "kept")
    assert [status for _, status in kinds(record)] == ["pass"], record["summary"]
    assert command("batch", "kept/jobs.txt", "-o", "results.jsonl").status == 0


def test_the_branch_that_is_taken_is_checked_and_the_other_is_listed(command):
    branches = {
        "then_branch": graph(block(y="a"), outputs="a"),
        "else_branch": graph([node("Softmax", ["x"], ["a"])], outputs="a"),
    }
    for which, kind in ((True, "attention"), (False, "softmax")):
        save(
            [node("Not", ["flag"], ["c"]), node("If", ["c"], ["y"], **branches)],
            INPUTS | {"flag": np.array([not which])},
            SCALE,
        )
        record = audit(command)
        assert kinds(record) == [(kind, "pass")] and "isn't taken" in record["unchecked"][0]["reason"]


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_weights_in_another_file(command, backend):
    weights = {"w": normal(8, 300)}
    save(
        [node("MatMul", ["x", "w"], ["z"]), node("Softmax", ["z"], ["y"])],
        {"x": X},
        weights,
        save_as_external_data=True,
        location="w.bin",
    )
    assert audit(command, "--backend", backend)["status"] == "pass"


def test_hazards_do_not_fail_the_audit(command):
    nodes = [
        node("Softmax", ["x"], ["a"], axis=1),
        node("Softmax", ["a"], ["b"], axis=3),
        node("Log", ["b"], ["y"]),
        node("Softmax", ["column"], ["c"], axis=1),
        node("Mul", ["dropped", "fill"], ["wide"]),
        node("Cast", ["wide"], ["half"], to=onnx.TensorProto.FLOAT16),
        node("Softmax", ["half"], ["d"], axis=1),
    ]
    inputs = {"x": X, "column": normal(5, 1), "attention_mask": KEPT, "dropped": np.eye(3, dtype=F32)}
    save(nodes, inputs, {"fill": F32(-1e9)}, opset=11, outputs="ycd")
    record = audit(command)
    found = {hazard["id"]: hazard["site"] for hazard in record["hazards"]}
    wanted = {"flattened-axes": "a", "applied-twice": "a", "log-of-softmax": "b", "wrong-axis": "c", "empty-rows": "d"}
    assert found == wanted | {"mask-ignored": "attention_mask"} and record["status"] == "pass"
    assert "hazard" in command("audit", "model.onnx").out


def test_inputs_are_made_with_odd_lengths_and_a_padded_row(command):
    save(
        [node("Cast", ["attention_mask"], ["z"], to=1), node("Softmax", ["z"], ["y"])],
        {"attention_mask": np.ones((1, 1), np.int64)},
    )
    model = onnx.load("model.onnx")
    for dim, name in zip(model.graph.input[0].type.tensor_type.shape.dim, ("batch", "n"), strict=True):
        dim.dim_param = name
    onnx.save(model, "model.onnx")
    assert command("audit", "model.onnx", "--json", "--save", "kept").record["inputs"] == {"attention_mask": [2, 13]}
    assert command("info", "kept/inputs.safetensors", "--stats", "--json").record["tensors"][0]["stats"]["min"] == 0
    assert command("audit", "model.onnx", "--json", "--dim", "n=5").record["inputs"] == {"attention_mask": [2, 5]}
    assert "it has batch, n" in command("audit", "model.onnx", "--dim", "m=5").err


def test_what_cannot_be_audited_gets_one_message(command, monkeypatch):
    def refusal(*words):
        status, out, err = command("audit", "model.onnx", *words)
        assert (status, out, err.count("\n")) == (2, "", 1)
        return err

    save([node("Relu", ["x"], ["y"])], {"x": X})
    assert "nothing was checked" in refusal()
    save([microsoft("NoSuchThing", ["x"])], {"x": X})
    assert "NoSuchThing" in refusal()
    save(block(), INPUTS, SCALE)
    np.savez("some.npz", x=X)
    assert "needs the input addend" in refusal("--inputs", "some.npz")
    assert "no capture" in refusal("--against", "some.npz")
    Path("model.onnx").write_bytes(Path("model.onnx").read_bytes()[:100])
    assert "damaged" in refusal()
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert all(f"pip install '.[{extra}]'" in refusal() for extra in ("onnxruntime", "openvino"))


def test_openvino_runs_the_model_where_onnx_runtime_is_missing(command, monkeypatch):
    save(block(), INPUTS, SCALE)
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "onnxruntime" else find(name))
    record = audit(command)
    assert (record["backend"], record["status"]) == ("openvino", "pass")
    assert "pip install '.[onnxruntime]'" in command("audit", "model.onnx", "--backend", "onnxruntime").err


def captured(eager):
    with sk.capture() as source:
        hidden, addend = torch.tensor(X), torch.tensor(INPUTS["addend"])
        for _ in range(2):
            if eager:
                hidden = (hidden @ hidden.mT * 0.3 + addend).softmax(-1) @ hidden
            else:
                hidden = torch.nn.functional.scaled_dot_product_attention(hidden, hidden, hidden, addend, scale=0.3)
    source.save("source.safetensors", **INPUTS)


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [({}, None), ({"mask": None}, "mask-ignored"), ({"scale": "other"}, "wrong-scale"), ({"axis": 2}, "wrong-axis")],
)
def test_an_export_is_traced_to_where_it_parts_from_its_source(command, eager, fault, cause):
    captured(eager)
    save([*block(y="h"), *block("h", **fault)], INPUTS, SCALE | {"other": F32(0.09)})
    record = command("audit", "model.onnx", "--against", "source.safetensors", "--json").record
    assert [status for _, status in kinds(record)] == ["pass", "fail" if cause else "pass"]
    assert [one["id"] for one in record["causes"][:1]] == [cause] * bool(cause)


def test_sites_after_the_first_failure_are_not_shown_as_passing(command):
    captured(eager=False)
    save([*block(y="h", mask=None), *block("h")], INPUTS, SCALE)
    record = audit(command, "--against", "source.safetensors")
    assert [status for _, status in kinds(record)] == ["fail", "not compared"] and "1 not compared" in record["summary"]


def test_one_wrong_row_is_not_averaged_away(command):
    x = normal(4096, 16)
    with sk.capture() as source:
        torch.tensor(x).softmax(-1)
    source.save("source.safetensors")
    bias = np.zeros_like(x)
    bias[7, x[7].argmax()] = 0.02
    save([node("Add", ["x", "bias"], ["z"]), node("Softmax", ["z"], ["y"])], {"x": x}, {"bias": bias})
    assert audit(command, "--against", "source.safetensors")["status"] == "fail"


def test_a_right_f16_softmax_of_large_logits_passes_on_the_engines_own_logits(command):
    x = (normal(8, 50) * 8 - 100).astype(np.float16)
    save([node("Mul", ["x", "factor"], ["z"]), node("Softmax", ["z"], ["y"])], {"x": x}, {"factor": np.float16(1.37)})
    record = audit(command)
    assert record["status"] == "pass" and "Only softmax and attention were checked" in record["summary"]


def test_pairing_reads_each_call_a_fixed_number_of_times():
    class Counted(InMemory):
        def read(self, region):
            reads.append(self)
            return super().read(region)

    layers, reads, roles = 20, [], ("q", "k", "v", "observed")
    source = pairing.Source(
        {f"{n}.attention.{role}": Counted(normal(*X.shape)) for n in range(layers) for role in roles}
    )
    partners = [source.partner_of(Call("attention", dict.fromkeys(roles, X)))[0] for _ in range(layers)]
    assert partners == [f"{n}.attention" for n in range(layers)] and len(reads) <= 5 * layers


def test_an_export_that_lost_a_softmax_fails(command):
    captured(eager=False)
    save(block(), INPUTS, SCALE)
    record = audit(command, "--against", "source.safetensors")
    assert record["status"] == "fail" and "Only the source has the call 1.attention" in record["summary"]


@pytest.mark.parametrize("x", [X, X[..., :3, :3]])
def test_a_softmax_between_transposes_agrees_with_its_source(command, x):
    with sk.capture() as source:
        torch.tensor(x).softmax(1)
    source.save("source.safetensors")
    swap = {"perm": [0, 3, 2, 1]}
    nodes = (
        node("Transpose", ["x"], ["a"], **swap),
        node("Softmax", ["a"], ["b"], axis=3),
        node("Transpose", ["b"], ["y"], **swap),
    )
    save(nodes, {"x": x}, opset=11)
    assert audit(command, "--against", "source.safetensors")["status"] == "pass"


def test_a_mask_whose_true_drops_is_made_that_way(command):
    filling = node("Where", ["mask", "fill", "zero"], ["addend"])
    save([filling, *block()], {"x": X, "mask": KEPT}, SCALE | {"fill": F32(-np.inf), "zero": F32(0)})
    record = command("audit", "model.onnx", "--json").record
    assert record["status"] == "pass" and "mask" in record["tensors"][0]["operands"]


def test_a_second_softmax_is_named(command):
    captured(eager=False)
    *first, softmax, mixing = block(y="h")
    mixing.input[0] = "twice"
    save([*first, softmax, node("Softmax", softmax.output, ["twice"]), mixing, *block("h")], INPUTS, SCALE)
    assert audit(command, "--against", "source.safetensors")["causes"][0]["id"] == "applied-twice"


def test_a_fault_between_two_sites_is_placed_there(command):
    captured(eager=False)
    save([*block(y="h"), node("Relu", ["h"], ["g"]), *block("g")], INPUTS, SCALE)
    assert "the fault lies before it" in audit(command, "--against", "source.safetensors")["summary"]


def test_a_capture_changes_nothing_and_sees_inside_pytorchs_own_layers():
    layer, x = torch.nn.MultiheadAttention(8, 2), torch.tensor(X[0])
    with sk.capture() as source:
        seen = layer(x, x, x)[0].log_softmax(dim=1)
        layer(x, x, x, need_weights=False)
    assert torch.equal(seen, layer(x, x, x)[0].log_softmax(1))
    assert [kind for kind, _ in source.calls] == ["softmax", "log-softmax", "attention"]


@pytest.mark.parametrize("shape", [(2, 2, 1, 5), (1, 4, 1, 5), (4, 5)])
def test_an_empty_sequence_is_seen_when_items_and_heads_are_merged(shape):
    kept = np.arange(5) < np.array([0, 0, 3, 3]).reshape(4, 1)
    assert Call("attention", {"mask": kept.reshape(shape)}).has_empty_item
    assert not Call("attention", {"mask": ~kept.reshape(shape)}).has_empty_item
