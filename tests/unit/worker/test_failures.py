"""What samestep makes of the errors that a real GPU, its libraries and its machine raise."""

import json
import re
from pathlib import Path

import pytest

from samestep.engine.expectations import judge
from samestep.errors import UsageError
from samestep.records.finding import Finding
from samestep.scenario.load import load_cases, shipped_folder
from samestep.virtual.core import sites
from samestep.virtual.core.instructions import action_at
from samestep.worker.failures import as_own_fault, cause_of, describe_failure

RECORDED = json.loads((Path(__file__).parents[3] / "conformance/recorded.json").read_text())
#: The recorded errors that no device rule raises.
OTHER_ERRORS = {
    "tensor_list_g",
    "save_load_missing_ordinal",
    "amp_bce",
    "no_amp_linear_mixed_dtype",
    "ddp_c_device_ids",
}


def raised(source, file="<test>", **names):
    with pytest.raises(Exception, match=r".") as caught:
        exec(compile(source, file, "exec"), names)
    return caught.value


def test_every_placement_error_that_a_gpu_raised_is_recognised():
    errors = [case for case in (*RECORDED["cases"], *RECORDED["nccl"]) if case["outcome"] == "error"]
    crashes = {case["name"] for case in errors if describe_failure(RuntimeError(case["message"])).check != "placement"}
    assert (len(errors) > 100, crashes) == (True, OTHER_ERRORS)


@pytest.mark.parametrize(
    ("message", "check"),
    [
        ("Pointer argument (at 0) cannot be accessed from Triton (cpu tensor?)", "placement"),
        ("Pointer argument cannot be accessed from Triton (cpu tensor?)", "placement"),
        ("Input type (torch.cuda.FloatTensor) and weight type (torch.FloatTensor) should be the same", "placement"),
        ("Input type (torch.cuda.HalfTensor) and weight type (torch.cuda.FloatTensor) should be the same", "crash"),
    ],
)
def test_other_messages(message, check):
    assert describe_failure(ValueError(message)).check == check


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("Failed to find C compiler. Please specify via CC environment variable."),
        RuntimeError("CUDA error: no kernel image is available for execution on the device"),
        Exception("CUDA_HOME does not exist, unable to compile CUDA op(s)"),
        raised("raise OSError('gcc returned 1')", "/env/site-packages/triton/runtime/build.py"),
    ],
)
def test_what_the_machine_lacks_is_not_the_programs_fault(error):
    assert cause_of(error) == "machine"


class Refusing:
    """Any operator on it fails, and so does any call of `fail`."""

    def fail(self, *arguments, **keywords):
        raise RuntimeError("refused")

    __truediv__ = __imul__ = __ge__ = __getitem__ = __setitem__ = __matmul__ = fail


@pytest.mark.parametrize(
    ("source", "action"),
    [
        ("y = 1 + x / (2 * one)", "div"),
        ("x *= one + 1", "mul"),
        ("y = abs(one) + (x >= 1)", "ge"),
        ("x[one + 1]", "index"),
        ("x[0] = 1", "index_put"),
        ("x @ x", "matmul"),
        ("print(x.fail(abs(one), max(1, 2)))", "fail"),
        ("[x][0].fail(one if one else x, key=[n for n in (1, 2)])", "fail"),
        ("(x\n  .fail(\n  one or x))", "fail"),
        ("call = x.fail; call(*[one], **dict(a=x))", "call"),
        ("call = x.fail; call(x, one)", "call"),
        ("raise KeyError(str(one))", None),
    ],
)
def test_the_operation_is_read_from_the_failing_instruction(source, action):
    error = raised(source, x=Refusing(), one=1)
    (site,) = [site for site in sites.stack_of(error) if site[0].co_filename == "<test>"]
    assert action_at(site) == action


@pytest.mark.parametrize(("name", "is_import_error"), [("deepspeed.ops", True), ("__main__", False)])
def test_any_error_in_loading_a_library_is_an_import_error(name, is_import_error):
    error = raised("None.log", "/env/site-packages/deepspeed/ops.py", __name__=name)
    assert describe_failure(error, is_about_the_stack=True).is_import_error == is_import_error
    assert not describe_failure(error).is_import_error  # a command's own import can be bisected


def test_only_an_error_in_samesteps_code_alone_is_its_own_fault():
    ours = raised("None / 2", sites.__file__.replace("virtual/core/sites", "worker/run"))
    assert as_own_fault(ours) is None  # this file took part
    ours.__traceback__ = ours.__traceback__.tb_next
    assert cause_of(as_own_fault(ours)) == "refusal"


@pytest.mark.parametrize(
    ("signature", "kind", "status"),
    [("div", "div", "xfailed"), ("mul", "multinomial", "failed"), ("policy", "policy buffer", "xfailed")],
)
def test_an_expectation_follows_a_signature_whatever_the_wording(tmp_path, signature, kind, status):
    (tmp_path / "s.yaml").write_text(f"expect: {{signature: 'placement:{signature}', reason: known}}")
    (case,) = load_cases([str(tmp_path / "s.yaml")])
    assert judge([Finding("placement", "RuntimeError: CUDA's words", kind=kind)], case.expectations, {})[0] == status


@pytest.mark.parametrize(
    ("keys", "words"),
    [("signature: div", "such as placement:div"), ("signature: 'parity:loss', check: crash", "not one of")],
)
def test_a_wrong_signature_is_refused(tmp_path, keys, words):
    (tmp_path / "s.yaml").write_text(f"expect: {{{keys}, reason: known}}")
    with pytest.raises(UsageError, match=words):
        load_cases([str(tmp_path / "s.yaml")])


def test_no_shipped_expectation_relies_on_the_wording_of_virtual_devices():
    texts = {file.name: file.read_text() for file in shipped_folder().rglob("*.yaml")}
    assert len(texts) > 20
    assert [name for name, text in texts.items() if re.search(r"match: .*(got (a )?tensor|NCCL)", text)] == []
