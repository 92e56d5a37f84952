"""Secrets reach the programs that need them, and nothing that is shown or stored."""

import dataclasses
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

import samestep
from samestep import credentials
from samestep.cli import main
from samestep.credentials import hide, reveal
from samestep.errors import CannotRun
from samestep.host.cache import cache_root
from samestep.stacks.provider import StackProvider
from support.runs import train_on_paper

TOKEN = "madeUp0Token"
URL = f"http://me:{TOKEN}@127.0.0.1:9/private"
REPORTS = ["--json=r.json", "--junit=r.xml", "--html=r.html", "--markdown=r.md"]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(credentials, "_originals", {})
    monkeypatch.setattr(credentials, "_learnt", {})


@pytest.mark.parametrize(
    ("text", "hidden"),
    [
        ("trl @ git+https://tok@127.0.0.1/trl@main", "trl @ git+https://***@127.0.0.1/trl@main"),
        ("--index=HTTP://me@work:p#w@127.0.0.1:80/a", "--index=HTTP://***@127.0.0.1:80/a"),
        ("https://me:a/b+c@127.0.0.1/trl@main", "https://***@127.0.0.1/trl@main"),
        ("redis://:a@127.0.0.1 redis://:b@127.0.0.1", "redis://***@127.0.0.1 redis://***1@127.0.0.1"),
        ("redis://:a@127.0.0.1,redis://:b@127.0.0.2", "redis://***@127.0.0.1,redis://***@127.0.0.2"),
        ("http://127.0.0.1/a.whl?private_token=tok&x=1", "http://127.0.0.1/a.whl?private_token=***&x=1"),
        ("http://127.0.0.1/a?key=k&X-Amz-Credential=c", "http://127.0.0.1/a?key=***&X-Amz-Credential=***"),
        (json.dumps("http://me:pä@127.0.0.1/?token=tö\n"), '"http://***@127.0.0.1/?token=***\\n"'),
        ("git+ssh://git@127.0.0.1/trl@main", None),
        ("git+http://127.0.0.1:80/trl@main", None),
        ("git+http://[::1]:80/trl@main", None),
        ("git+file:///my/trl@main", None),
    ],
)
def test_a_mask_takes_the_place_of_the_secret_alone_and_can_be_undone(text, hidden):
    assert hide(text) == hide(hide(text)) == (hidden or text)
    assert reveal(hide(text)) == text


@pytest.mark.parametrize(
    ("text", "hidden"),
    [
        ("train --hub_token=abc --api-key abc --lr 1", "train --hub_token=*** --api-key *** --lr 1"),
        ("+ export WANDB_API_KEY=abc; PGPASSWORD='a b' psql", "+ export WANDB_API_KEY=***; PGPASSWORD='***' psql"),
        ("Namespace(hub_token='abc', seed=1)", "Namespace(hub_token='***', seed=1)"),
        ('{"clientSecret": "abc"} logger.wandb.api_key=abc', '{"clientSecret": "***"} logger.wandb.api_key=***'),
        ('{"api_key":"abc"} --openai_key Zq81xLm0aB7c', '{"api_key":"***"} --openai_key ***'),
        ("wandb:\n  api_key: abc\n  project: mine", "wandb:\n  api_key: ***\n  project: mine"),
        ("TEXT_KEY=messages --max_token 4096 --pooling_token cls loss/token=0.5 Invalid token: 5", None),
        ("--env=HF_TOKEN=abc", "--env=HF_TOKEN=***"),
        (f"login hf_{'a' * 34} sk-{'b' * 30} AKIA{'C' * 16}", "login *** *** ***"),
        (f"Authorization: Bearer {'d' * 20}", "Authorization: Bearer ***"),
        ("--max_new_tokens 128 --eos_token <e> --pad_token=pad --tokenizer gpt2 --text_key content", None),
        ("hub_token=None use_auth_token=True TOKENIZERS_PARALLELISM=false --token --next", None),
        ("login(token=os.environ['HF_TOKEN']) if token==other else hf_hub_download", None),
    ],
)
def test_a_secret_is_known_by_its_name_or_its_form(text, hidden):
    assert hide(text) == hide(hide(text)) == (hidden or text)


def test_a_secret_that_was_seen_is_masked_wherever_it_stands():
    words = ["sh", "-c", "train --password 'first secret'", "--api-key", 'second"secret', "--token", "short"]
    credentials.learn(
        credentials.secrets_in(words, {"MY_SECRET": "third-secret", "MY_PATH": "no-secret", "A_KEY": "/"})
    )
    assert hide("first secret, third-secret, no-secret, short, /") == "***, ***, no-secret, short, /"
    assert hide(json.dumps('second"secret')) == '"***"'
    assert credentials.hide_within({"words": words[3:], "env": {"MY_SECRET": "a"}, "n": 1}) == {
        "words": ["--api-key", "***", "--token", "***"],
        "env": {"MY_SECRET": "***"},
        "n": 1,
    }


def test_a_secret_that_is_part_of_samesteps_own_paths_leaves_them_usable():
    assert credentials.secrets_in((), {"DB_PASSWORD": "samestep", "API_KEY": "kept-secret"}) == ["kept-secret"]


def test_masking_takes_no_longer_than_reading():
    started = time.monotonic()
    for text in ("a=" * 100_000, "a" * 200_000, "--a " * 50_000, "a='" * 50_000, "a_" * 100_000 + "=b"):
        assert hide(text) == text
    assert time.monotonic() - started < 10


def test_a_mask_is_not_filled_with_the_secret_of_another_host():
    hide(URL)
    assert reveal("http://***@127.0.0.2/private") == "http://127.0.0.2/private"


def test_a_child_samestep_can_reveal_what_its_parent_hid():
    script = f"from samestep.credentials import reveal; print(reveal({hide(URL)!r}))"
    environment = os.environ | credentials.for_children()
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).strip() == URL


@pytest.mark.parametrize(
    ("arguments", "scenario"),
    [
        (["run", "s.yaml", f"--with=git+{URL}"], {"trainer": "sft"}),
        (["compare", "s.yaml", f"--base=trl @ git+{URL}", f"--head=git+{URL}@next"], {"trainer": "sft"}),
        (["run", "s.yaml"], {"matrix": {"stack": [{"packages": [f"git+{URL}"]}, {"packages": ["trl"]}]}}),
        (["run", "s.yaml"], {"command": ["train", URL], "matrix": {"env": [{"DATA": URL}, {"DATA": "b"}]}}),
        (["nightly", "s.yaml", f"--head=git+{URL}@{'a' * 40}", "--summary=summary.md"], {"trainer": "sft"}),
        (["check", "--gpus=2", "--", "train", f"--data={URL}"], {}),
    ],
)
def test_no_report_and_no_terminal_holds_a_token(monkeypatch, arguments, scenario):
    def refuse(provider, choice, needs=(), *, cuda=False):
        raise CannotRun(f"cannot build {' '.join(map(reveal, choice.packages))}")

    monkeypatch.setattr(StackProvider, "get", refuse)
    Path("s.yaml").write_text(json.dumps(scenario))
    done = CliRunner().invoke(main, [arguments[0], *REPORTS, *arguments[1:]])
    texts = [done.output, *(file.read_text() for file in Path().iterdir() if file.name != "s.yaml")]
    assert (done.exit_code, len(texts) >= 5) == (3, True), done.output
    assert [text for text in texts if TOKEN in text] == []
    assert "***@127.0.0.1:9/private" in Path("r.json").read_text()


@pytest.mark.parametrize(
    "arguments", [["run", URL], ["report", URL], ["doctor", URL], ["run", f"--with=trl = {URL}"], ["run", "s.yaml"]]
)
def test_a_wrong_call_does_not_repeat_a_token(arguments):
    Path("s.yaml").write_text(f"steps: http://me:{TOKEN * 8}@127.0.0.1/")
    done = CliRunner().invoke(main, arguments)
    assert (done.exit_code, TOKEN in done.output, "***@127.0.0.1" in done.output) == (2, False, True)


def test_a_command_gets_its_token_and_the_run_folder_keeps_none(monkeypatch):
    execute = samestep.Session.execute
    train_on_paper(monkeypatch)
    made_up, _ = StackProvider().for_trainer("sft", samestep.Options().stack)
    stack = dataclasses.replace(made_up, python=Path(sys.executable))
    monkeypatch.setattr(StackProvider, "for_trainer", lambda *_, **__: (stack, None))
    monkeypatch.setattr(samestep.Session, "execute", execute)
    Path("train.py").write_text("import os, sys\nraise KeyError(sys.argv[1] == os.environ['DATA'], sys.argv[1])")
    result = samestep.run(command=["python", "train.py", URL], env={"DATA": hide(URL)})
    assert "KeyError: (True, 'http://***@127.0.0.1:9/private')" in result.reason
    Path("train.py").write_text("import sys\nraise KeyError('x' * 280 + ' ' + sys.argv[1])")
    assert TOKEN[:6] not in samestep.run(command=["python", "train.py", URL]).reason  # a long message is cut
    stored = [(file.name, file.read_text()) for file in cache_root().glob("runs/*/*") if file.is_file()]
    assert {"job.json", "launcher.log", "events.jsonl"} <= dict(stored).keys()
    assert [name for name, text in stored if TOKEN in text] == []


def test_a_binary_file_goes_only_if_it_holds_a_token():
    files = [Path("secret.bin"), Path("plain.bin")]
    for file, url in zip(files, (URL, "http://127.0.0.1/a"), strict=True):
        file.write_bytes(b"\x80\x02X" + url.encode() + b"q\x00")
    credentials.remove_if_secret(files)
    assert [file.exists() for file in files] == [False, True]
