import json
import sys

import pytest
import torch
from random_models import random_model, save_run, save_theirs

from nanocope import harness, sample, train
from nanocope.cli.errors import UserError
from nanocope.data import prepare_text
from nanocope.data.tokenization import characters, named
from nanocope.model import GPT
from nanocope.training import loading
from nanocope.training.runtime import DeviceOptions, Runtime

pytestmark = pytest.mark.heavy
pytest_plugins = ["hf_fixtures"]
STORY = "The river was quiet that morning, and the naïve boatman sang 中文 to the herons. " * 2


@pytest.fixture(scope="module")
def byte_run(tmp_path_factory):
    """A model with a window of 8 bytes, which has learnt to recite "abcdef"."""
    folder = tmp_path_factory.mktemp("harness")
    (folder / "text.txt").write_text("abcdef" * 200)
    prepare_text.main([str(folder / "text.txt"), f"--out_dir={folder / 'data'}", "--tokenizer=byte"])
    flags = "--n_layer=1 --n_head=2 --n_embd=32 --block_size=8 --batch_size=4 --gradient_accumulation_steps=1"
    flags += " --max_iters=30 --learning_rate=1e-2 --warmup_iters=0 --eval_iters=1 --device=cpu"
    train.main([*flags.split(), f"--dataset={folder / 'data'}", f"--out_dir={folder}"])
    return folder


@pytest.mark.parametrize("batch_tokens", [1, 20, 4096])
def test_scores_do_not_depend_on_the_batch_and_cover_long_texts(byte_run, batch_tokens):
    from nanocope.hf.scorer import Scorer

    scorer = Scorer(loading.load_trained(byte_run), {}, None, batch_tokens, Runtime(DeviceOptions(device="cpu")))
    model, _ = sample.load(byte_run)

    def score(ids, count):
        scores = model(torch.tensor([[*ids[:-1]]]))[0][0].log_softmax(1).detach()
        return sum(float(scores[-i, ids[-i]]) for i in range(1, count + 1))

    cases = {
        (b"ab", b"cd"): (score(b"abcd", 2), True),
        (b"ab", b"cx"): (score(b"abcx", 2), False),
        (b"a", b""): (0, True),
        (b"0123456789ab", b"c"): (score(b"456789abc", 1), True),
        (b"a", b"bxdefabcde"): (score(b"abxdefabc", 8) + score(b"xdefabcde", 2), False),
    }
    results = scorer._loglikelihood_tokens([(None, [*context], [*rest]) for context, rest in cases])
    assert results == [(pytest.approx(total, abs=1e-4), greedy) for total, greedy in cases.values()]


def test_the_command_says_what_it_lacks(byte_run, monkeypatch):
    with pytest.raises(UserError, match="--tasks=hellaswag"):
        harness.main([f"--out_dir={byte_run}"])
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    with pytest.raises(UserError, match="pip install lm-eval"):
        harness.main([f"--out_dir={byte_run}", "--tasks=hellaswag"])


def test_a_folder_as_json_is_refused_before_any_work(tmp_path):
    with pytest.raises(UserError, match="is a folder; name a file"):
        harness.main([f"--out_dir={tmp_path}", "--tasks=any", f"--json={tmp_path}"])


@pytest.fixture
def local_task(tmp_path, monkeypatch):
    """Write a task's files. lm-eval's own are left out, as they take long to list."""
    import lm_eval.tasks

    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)  # or it reports each load
    manager = lm_eval.tasks.TaskManager
    monkeypatch.setattr(lm_eval.tasks, "TaskManager", lambda **keys: manager(include_defaults=False, **keys))

    def write(kind, rows, metric, **keys):
        data, path = tmp_path / f"{kind}.jsonl", tmp_path / f"{kind}.yaml"
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        files = {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path / "cache")}
        task = {"task": kind, "output_type": kind, "dataset_path": "json", "dataset_kwargs": files}
        task |= {"test_split": "test", "doc_to_text": "q", "doc_to_target": "a"}
        path.write_text(json.dumps(task | {"metric_list": [{"metric": metric}]} | keys))  # JSON is YAML
        return str(path)

    return write


@pytest.mark.parametrize("kind", ["start token", "declared start token", "bytes"])
def test_scores_are_those_of_lm_evals_hugging_face_back_end(kind, local_task, transformers, exported, tmp_path):
    import lm_eval
    from lm_eval.models.huggingface import HFLM

    if kind == "bytes":
        source, folders = save_run(tmp_path, random_model(named("byte")), named("byte")) / "best.pt", ["to"]
    else:
        save_theirs(tmp_path / "theirs", adds_start=kind == "start token")
        source, folders = f"hf:{tmp_path / 'theirs'}", ["theirs", "to"]
    exported(source)
    questions = [
        {"q": "The capital of France is", "options": ["Paris", "a banana"], "a": 0},
        {"q": STORY + "He was a ", "options": ["heron", "boatman"], "a": 1},
        {"q": "", "options": ["Hello", "world"], "a": 0},
    ]
    prompts = [{"q": "One, two,", "a": " four"}, {"q": STORY, "a": "no"}]
    tasks = [
        local_task("multiple_choice", questions, "acc", doc_to_choice="options"),
        local_task("loglikelihood_rolling", [{"q": "", "a": STORY}, {"q": "", "a": "Hi."}], "bits_per_byte"),
        local_task("generate_until", prompts, "exact_match", generation_kwargs={"until": [","], "max_gen_toks": 6}),
    ]

    def answers(results, name):
        return sum((sample["filtered_resps"] for sample in results["samples"][name]), [])

    # So short a window that the story is cut, and rolls
    ours = harness.main([f"--tasks={','.join(tasks)}", f"--init_from={source}", "--max_length=24", "--device=cpu"])
    for folder in folders:
        reference = HFLM(str(tmp_path / folder), device="cpu", max_length=24, trust_remote_code=True)
        theirs = lm_eval.simple_evaluate(reference, tasks=tasks, task_manager=lm_eval.tasks.TaskManager())
        for name in "multiple_choice", "loglikelihood_rolling":
            a, b = (torch.tensor(answers(results, name)) for results in (ours, theirs))
            torch.testing.assert_close(a, b, atol=1e-3, rtol=0)
        assert answers(ours, "generate_until") == answers(theirs, "generate_until") != ["", ""]

    # An empty context is an empty prompt.
    model, tokenizer = sample.load(source)
    ids = tokenizer.prompt("") + tokenizer.encode(" world")
    scores = model(torch.tensor([ids[:-1]]))[0][0, :, : tokenizer.vocab_size].log_softmax(1).detach()
    assert answers(ours, "multiple_choice")[-1][0] == pytest.approx(
        scores[range(len(scores)), ids[1:]].sum().item(), abs=1e-3
    )


def test_a_local_group(byte_run, local_task, tmp_path):
    local_task("multiple_choice", [{"q": "abcde", "a": 0}], "acc", doc_to_choice=["f", "x"], target_delimiter="")
    group = tmp_path / "group.yaml"
    group.write_text("group: mine\ntask: [multiple_choice]\naggregate_metric_list: [{metric: acc}]\n")
    assert harness.main([f"--out_dir={byte_run}", f"--tasks={group}"])["results"]["mine"]["acc,none"] == 1
    group.write_text("group: mine\ntask: [lost]\n")
    with pytest.raises(UserError, match="the names in a group"):
        harness.main([f"--out_dir={byte_run}", f"--tasks={group}"])


def test_a_model_of_characters_and_what_it_cannot_do(local_task, tmp_path, monkeypatch):
    def run(text, *flags):
        task = local_task("loglikelihood_rolling", [{"q": "", "a": text}], "bits_per_byte")
        return harness.main([f"--out_dir={tmp_path}", f"--tasks={task}", *flags])["samples"]["loglikelihood_rolling"]

    tokenizer = characters("abc")
    model, ids = random_model(tokenizer, pos="abs"), torch.tensor([[0, 2, 0, 1]])
    save_run(tmp_path, model, tokenizer)
    expected = model(ids[:, :-1])[0][0, :, :3].log_softmax(1)[range(3), ids[0, 1:]].sum().item()
    assert run("cab")[0]["filtered_resps"] == [pytest.approx(expected, abs=1e-4)]
    with pytest.raises(UserError, match="'x'.*\n.*a model of bytes"):
        run("cabx")
    with pytest.raises(UserError, match="more than this model's 32 absolute positions"):
        run("cab", "--max_length=33")
    monkeypatch.setattr(GPT, "forward", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(UserError, match="out of memory. Lower batch_tokens"):
        run("cab")


def test_a_trained_checkpoint_and_the_flags(byte_run, local_task, tmp_path, capsys):
    rows = [{"q": "fab", "a": "cde"}, {"q": "cd", "a": "e"}, {"q": "a", "a": "wrong"}]
    task = local_task("generate_until", rows, "exact_match", generation_kwargs={"until": ["fa"]})
    out = tmp_path / "results.json"
    harness.main([f"--out_dir={byte_run}", f"--tasks={task}", "--limit=2", f"--json={out}"])
    assert json.loads(out.read_text())["generate_until"]["exact_match,none"] == 1
    assert "|exact_match|" in capsys.readouterr().out
    results = harness.main([f"--out_dir={byte_run}", f"--tasks={task}", "--num_fewshot=1"])
    assert all("\n\n" in sample["arguments"][0][0] for sample in results["samples"]["generate_until"])


def test_bad_tasks_are_explained(byte_run, local_task, tmp_path):
    lost = local_task("loglikelihood_rolling", [], "bits_per_byte")
    (tmp_path / "loglikelihood_rolling.jsonl").unlink()
    unsafe = local_task("generate_until", [{"q": "a", "a": "b"}], "exact_match", unsafe_code=True)
    for task, message in (("helaswag", "is neither a task"), (lost, "cannot load"), (unsafe, "would run code")):
        with pytest.raises(UserError, match=message):
            harness.main([f"--out_dir={byte_run}", f"--tasks={task}"])
