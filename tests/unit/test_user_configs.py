"""Reading users' accelerate and DeepSpeed config files."""

import json

import pytest

from samestep.engine.jobs import job_for
from samestep.errors import UsageError
from samestep.launch.configs import write_configs
from samestep.records.job import RunFolder
from samestep.records.layout import MODES, Mesh, Mode
from samestep.scenario.case import Case
from samestep.scenario.load import load_scenario

ZERO3 = {"zero_optimization": {"stage": 3}, "bf16": {"enabled": True}, "train_batch_size": 512, "scheduler": {}}
FSDP2 = "distributed_type: FSDP\nfsdp_config: {fsdp_version: 2}\nparallelism_config: "


@pytest.fixture
def settings_with(tmp_path):
    def load(content, name="config.yaml", scenario=""):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        (tmp_path / "s.yaml").write_text(f"parallelism: {name}\n{scenario}")
        return load_scenario(tmp_path / "s.yaml")[0].settings

    return load


@pytest.mark.parametrize(
    ("content", "mode"),
    [
        ("distributed_type: 'NO'", MODES["single"]),
        ("distributed_type: multi_gpu", MODES["ddp"]),
        ("distributed_type: FSDP", MODES["fsdp1"]),
        ("distributed_type: FSDP\nfsdp_config: {fsdp_sharding_strategy: NO_SHARD}", Mode("fsdp1")),
        ("distributed_type: FSDP\nfsdp_config: {fsdp_version: 2, fsdp_offload_params: true}", MODES["fsdp2-offload"]),
        ("distributed_type: DEEPSPEED\ndeepspeed_config: {offload_optimizer_device: cpu}", MODES["zero2-offload"]),
        ('{"zero_optimization": {"stage": 0}}', Mode("zero0")),
        ('{"train_batch_size": 8, "note": "http://a/*"}', Mode("zero0")),
        ('{"Zero_Optimization": {"Stage": 3.0}}', MODES["zero3"]),
        ("distributed_type: MULTI_GPU\nparallelism_config: {parallelism_config_tp_size: 1}", MODES["ddp"]),
    ],
)
def test_the_mode_follows_from_the_file(settings_with, content, mode):
    assert settings_with(content).mode == mode


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(ZERO3),
        json.dumps(ZERO3, indent="\t"),
        json.dumps(ZERO3, indent=2).replace("\n", "\r\n").encode("utf-16"),
        json.dumps(ZERO3, separators=(",", ":")).encode("utf-8-sig"),
    ],
)
def test_a_deepspeed_file_in_any_form_is_fitted_to_the_case(settings_with, tmp_path, content):
    job = job_for(Case("", settings_with(content, "my config.json")), "virtual")
    write_configs(job, RunFolder(tmp_path))
    written = json.loads(RunFolder(tmp_path).deepspeed_config.read_text())
    assert (job.parallelism, job.precision) == ("zero3", "bf16")
    assert (written["zero_optimization"], written["train_batch_size"]) == ({"stage": 3}, "auto")
    assert ("scheduler" in written, "gradient_clipping" in written) == (True, False)


@pytest.mark.parametrize(
    ("content", "scenario", "mesh"),
    [
        (FSDP2 + "{parallelism_config_dp_replicate_size: 2, parallelism_config_dp_shard_size: 2}", "", Mesh(2, 2)),
        (
            FSDP2 + "{parallelism_config_dp_replicate_size: 2, parallelism_config_dp_shard_size: 2}",
            "gpus: 8",
            Mesh(2, 4),
        ),
        (FSDP2 + "{parallelism_config_dp_shard_size: 2, parallelism_config_cp_size: 2}", "", Mesh(1, 2, 1, 2)),
        ("distributed_type: MULTI_GPU\nparallelism_config: {parallelism_config_tp_size: 2}", "", Mesh(1, 1, 2)),
        ('{"zero_optimization": {"stage": 2}, "tensor_parallel": {"autotp_size": 2}}', "gpus: 4", Mesh(1, 2, 2)),
        ('{"zero_optimization": {"stage": 3}, "sequence_parallel_size": 2}', "", Mesh(1, 1, 1, 2)),
        ("distributed_type: FSDP\nfsdp_config: {fsdp_sharding_strategy: HYBRID_SHARD}", "nodes: 2", Mesh(2, 2)),
    ],
)
def test_a_mesh_in_the_file_is_honoured(settings_with, content, scenario, mesh):
    settings = settings_with(content, scenario=scenario)
    assert (settings.mesh, settings.why_impossible()) == (mesh, None)


def test_a_configs_own_optimizer_is_kept_and_its_reference_has_it_too(settings_with):
    optimizer = {"type": "AdamW", "params": {"lr": 0.002, "betas": [0.8, 0.9], "eps": "auto"}}
    job = job_for(Case("", settings_with(json.dumps({**ZERO3, "optimizer": optimizer}))), "virtual")
    reference = job.reference("full_batch")
    assert job.trainer_args == {"learning_rate": 0.002, "adam_beta1": 0.8, "adam_beta2": 0.9}
    assert (reference.ranks, reference.parallelism, reference.user_config["optimizer"]) == (1, "zero1", optimizer)


def test_an_accelerate_file_leads_to_its_deepspeed_file_and_the_scenario_overrides_both(settings_with, tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps(ZERO3))
    content = "distributed_type: DEEPSPEED\ndeepspeed_config: {deepspeed_config_file: ds.json}"
    assert settings_with(content).precision == "bf16"
    assert settings_with(content, scenario="precision: fp32").precision == "fp32"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("a: 1\ndistributed_type: MEGATRON_LM", "config.yaml:2: distributed_type: unknown value"),
        ('{"zero_optimization": {\n"stage": 2,\n"stage": 3}}', "config.yaml:3: 'stage' is given twice"),
        ('{"zero_optimization": {"stage": 3,\n"offload_param": {"device": "nvme"}}}', "config.yaml:2: "),
        (
            '{"zero_optimization": {},\n"gradient_clipping": "1,0"}',
            "config.yaml:2: gradient_clipping: must be a number",
        ),
        ("distributed_type: DEEPSPEED\ndeepspeed_config: {deepspeed_config_file: gone.json}", "no file gone.json"),
        ("distributed_type: FSDP\nmixed_precison: bf16", "config.yaml:2: .*did you mean 'mixed_precision'"),
        ("distributed_type: FSDP\nDistributed_Type: 'NO'", "config.yaml:2: 'distributed_type' is given twice"),
        ("distributed_type:\xa0FSDP\nmixed_precision: bf16", "non-breaking space"),
        ('{"zero_optimization": {},\n"gradient_accumulation_steps": 2.5}', "config.yaml:2: 2.5 is not a whole"),
        ('{"zero_optimization": {}, "bf16": {"enabled": true},\n"fp16": {"enabled": true}}', "config.yaml:2: .*both"),
        (FSDP2 + "{parallelism_config_sp_size: 2}", "config.yaml:3: parallelism_config_sp_size needs DeepSpeed"),
        (FSDP2 + "{tp_size: 2}", "config.yaml:3: unknown key 'tp_size'"),
        ("learning_rate: 3", "neither an accelerate config"),
    ],
)
def test_faults_are_reported_in_the_config_file(settings_with, content, words):
    with pytest.raises(UsageError, match=words):
        settings_with(content)


def test_a_comment_in_json_is_named_as_the_cause(settings_with):
    with pytest.raises(UsageError, match=r"ds\.json:2: JSON has no comments"):
        settings_with('{"a": "//",\n// ZeRO\n"zero_optimization": {}}', "ds.json")


def test_the_default_batch_grows_to_fit_the_files_accumulation(settings_with):
    settings = settings_with('{"zero_optimization": {"stage": 2}, "gradient_accumulation_steps": 16}')
    assert (settings.batch_size, settings.why_impossible()) == (64, None)
