"""Reading users' accelerate and DeepSpeed config files."""

import json

import pytest

import samestep
from samestep.engine.jobs import job_for
from samestep.errors import UsageError
from samestep.launch.configs import write_configs
from samestep.records.job import RunFolder
from samestep.records.layout import MODES, Mesh, Mode
from samestep.scenario.case import Case
from samestep.scenario.load import load_scenario
from support.runs import train_on_paper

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
        ("distributed_type: FSDP\nfsdp_config: {version: 2}", MODES["fsdp2"]),
        ("distributed_type: FSDP\nfsdp_config: {fsdp_backward_prefetch_policy: BACKWARD_PRE}", MODES["fsdp1"]),
        ('{"zero_optimization": {"stage": 3, "cpu_offload_param": false}, "fp8": {}}', MODES["zero3"]),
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
    job = job_for(Case("", settings_with(content, "my config.json")), "virtual").training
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
    reference = job.layout.plain(1)
    assert job.training.trainer_args == {"learning_rate": 0.002, "adam_beta1": 0.8, "adam_beta2": 0.9}
    assert (reference.world_size, reference.parallelism, reference.user_config["optimizer"]) == (1, "zero1", optimizer)


def test_an_accelerate_file_leads_to_its_deepspeed_file_and_the_scenario_overrides_both(settings_with, tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps(ZERO3))
    content = "distributed_type: DEEPSPEED\ndeepspeed_config: {deepspeed_config_file: ds.json}"
    assert settings_with(content).precision == "bf16"
    assert settings_with(content, scenario="precision: fp32").precision == "fp32"


def test_an_edit_of_the_deepspeed_file_alone_is_seen(settings_with, tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps(ZERO3))
    settings = settings_with("distributed_type: DEEPSPEED\ndeepspeed_config: {deepspeed_config_file: ds.json}")
    assert settings.mode == MODES["zero3"]
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 2}}')
    assert settings.mode == MODES["zero2"]


def test_keys_that_ask_for_more_than_the_case_does_are_named(settings_with, tmp_path, monkeypatch):
    usual = "distributed_type: MULTI_GPU\ndebug: false\ndowncast_bf16: 'no'\nnum_processes: 8\ntpu_env: []\n"
    assert settings_with(usual).user_config.left_out == ()
    settings_with(usual + "dynamo_config: {dynamo_backend: INDUCTOR}\nfsdp_config: {fsdp_version: 2}")
    train_on_paper(monkeypatch)
    notes = samestep.run(parallelism=str(tmp_path / "config.yaml")).notes
    assert "these keys of config.yaml were left out: dynamo_config, fsdp_config" in notes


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
        ("distributed_type: DEEPSPEED\ndeepspeed_config: {zero_stge: 3}", "config.yaml:2: .*mean 'zero_stage'"),
        ("distributed_type: FSDP\nfsdp_config:\n  fsdp_verison: 2", "config.yaml:3: .*mean 'fsdp_version'"),
        ("distributed_type: FSDP\nfsdp_config: {fsdp_sharding_strategy: FULL_SHRAD}", "mean 'FULL_SHARD'"),
        ('{"zero_optimization": {"stge": 3}}', "mean 'stage'"),
        ('{"zero_optimization": {}, "bf61": {"enabled": true}}', "mean 'bf16'"),
        ('{"zero_optimization": {}, "fp16": {"enable": true}}', "mean 'enabled'"),
        (
            "distributed_type: DEEPSPEED\ndeepspeed_config: {deepspeed_config_file: config.yaml, zero_stage: 3}",
            "refuses zero_stage beside deepspeed_config_file",
        ),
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
