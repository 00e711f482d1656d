import json
import sys

import pytest
import torch
from random_models import llama_folder

from nanocope import harness, train
from nanocope.cli.errors import UserError
from nanocope.data import prepare_text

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
    cfg = harness.HarnessConfig(out_dir=str(byte_run), tasks=["any"], batch_tokens=batch_tokens, device="cpu")
    adapter = harness.Adapter(cfg)

    def score(ids, count):
        scores = adapter.model(torch.tensor([[*ids[:-1]]]))[0][0].log_softmax(1).detach()
        return sum(float(scores[-i, ids[-i]]) for i in range(1, count + 1))

    cases = {
        (b"ab", b"cd"): (score(b"abcd", 2), True),
        (b"ab", b"cx"): (score(b"abcx", 2), False),
        (b"", b"x"): (score([256, *b"x"], 1), False),
        (b"a", b""): (0, True),
        (b"0123456789ab", b"c"): (score(b"456789abc", 1), True),
        (b"a", b"bxdefabcde"): (score(b"abxdefabc", 8) + score(b"xdefabcde", 2), False),
    }
    results = adapter._loglikelihood_tokens([(None, [*context], [*rest]) for context, rest in cases])
    assert results == [(pytest.approx(total, abs=1e-4), greedy) for total, greedy in cases.values()]


def test_a_llama_has_its_start_token_a_modest_window_and_the_flags_changes(tmp_path):
    llama_folder(tmp_path, max_position_embeddings=10**7)
    adapter = harness.Adapter(harness.HarnessConfig(init_from=f"hf:{tmp_path}", tasks=["any"], window=5, device="cpu"))
    ids = adapter.tok_encode(STORY * 2)
    assert ids == [adapter.eot_token_id, *adapter.tok_encode(STORY * 2, add_special_tokens=False)] and ids[0] == 0
    assert (adapter.max_length, adapter.model.config.window) == (2048, 5) and len(ids) > 257
    scores = adapter.model(torch.tensor([ids]))[0][0, :, : adapter.vocabulary.vocab_size].log_softmax(1).detach()
    ((total, _),) = adapter._loglikelihood_tokens([(None, [], ids[1:])])
    assert total == pytest.approx(float(scores[range(len(ids) - 1), ids[1:]].sum()), rel=1e-5)


def test_the_command_says_what_it_lacks(byte_run, monkeypatch):
    with pytest.raises(UserError, match="--tasks=hellaswag"):
        harness.main([f"--out_dir={byte_run}"])
    monkeypatch.setitem(sys.modules, "lm_eval.api.model", None)
    with pytest.raises(UserError, match="pip install lm-eval"):
        harness.main([f"--out_dir={byte_run}", "--tasks=hellaswag"])


def test_a_folder_as_json_is_refused_before_any_work(tmp_path):
    with pytest.raises(UserError, match="is a folder; name a file"):
        harness.main([f"--out_dir={tmp_path}", "--tasks=any", f"--json={tmp_path}"])


def test_running_out_of_memory_is_explained(byte_run, monkeypatch):
    adapter = harness.Adapter(harness.HarnessConfig(out_dir=str(byte_run), tasks=["any"], device="cpu"))
    monkeypatch.setattr(adapter.model, "hidden", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(UserError, match="out of memory. Lower batch_tokens"):
        adapter._loglikelihood_tokens([(None, [1], [2])])


@pytest.fixture
def local_task(tmp_path, monkeypatch):
    """Write a task's files. lm-eval's own are left out, as they take long to list."""
    import lm_eval.tasks

    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)  # or it reports each load
    manager = lm_eval.tasks.TaskManager
    monkeypatch.setattr(lm_eval.tasks, "TaskManager", lambda: manager(include_defaults=False))

    def write(kind, rows, metric, **keys):
        data, path = tmp_path / f"{kind}.jsonl", tmp_path / f"{kind}.yaml"
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        files = {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path / "cache")}
        task = {"task": kind, "output_type": kind, "dataset_path": "json", "dataset_kwargs": files}
        task |= {"test_split": "test", "doc_to_text": "q", "doc_to_target": "a"}
        path.write_text(json.dumps(task | {"metric_list": [{"metric": metric}]} | keys))  # JSON is YAML
        return str(path)

    return write


@pytest.mark.heavy
def test_gpt2_scores_as_with_the_hugging_face_back_end(local_task):
    import lm_eval
    from lm_eval.models.huggingface import HFLM

    questions = [
        {"q": "The capital of France is", "options": ["Paris", "a small banana"], "a": 0},
        {"q": "One, two, three,", "options": ["ten", "four"], "a": 1},
        {"q": STORY + "He was a ", "options": ["heron", "boatman"], "a": 1},
        {"q": "", "options": ["Hello", "world"], "a": 0},
    ]
    prompts = [{"q": "One, two, three,", "a": " four"}, {"q": STORY, "a": "no"}]
    tasks = [
        local_task("multiple_choice", questions, "acc", doc_to_choice="options"),
        local_task("loglikelihood_rolling", [{"q": "", "a": STORY}, {"q": "", "a": "Hi."}], "bits_per_byte"),
        local_task("generate_until", prompts, "exact_match", generation_kwargs={"until": [","], "max_gen_toks": 6}),
    ]
    # So short a window that the story is cut, and rolls, in both
    ours = harness.main([f"--tasks={','.join(tasks)}", "--init_from=gpt2", "--max_length=24", "--device=cpu"])
    reference = HFLM("openai-community/gpt2", device="cpu", max_length=24)
    theirs = lm_eval.simple_evaluate(reference, tasks=tasks, task_manager=lm_eval.tasks.TaskManager())

    def answers(results, kind):
        return [sample["filtered_resps"] for sample in results["samples"][kind]]

    for kind in "multiple_choice", "loglikelihood_rolling":
        a, b = (torch.tensor(sum(answers(results, kind), [])) for results in (ours, theirs))
        print(f"{kind}: largest difference {(a - b).abs().max():.1e}")
        torch.testing.assert_close(a, b, atol=1e-3, rtol=0)
    assert answers(ours, "generate_until") == answers(theirs, "generate_until")
    assert answers(ours, "generate_until")[0] == [" four"]
    for kind, metrics in theirs["results"].items():
        (name,) = (key for key in metrics if key.endswith(",none") and "stderr" not in key)
        assert ours["results"][kind][name] == pytest.approx(metrics[name], rel=1e-4)


@pytest.mark.heavy
def test_a_trained_checkpoint_and_the_flags(byte_run, local_task, tmp_path, capsys):
    rows = [{"q": "fab", "a": "cde"}, {"q": "cd", "a": "e"}, {"q": "a", "a": "wrong"}]
    task = local_task("generate_until", rows, "exact_match", generation_kwargs={"until": ["", "fa"]})
    out = tmp_path / "results.json"
    harness.main([f"--out_dir={byte_run}", f"--tasks={task}", "--limit=2", f"--json={out}"])
    assert json.loads(out.read_text())["generate_until"]["exact_match,none"] == 1
    assert "|exact_match|" in capsys.readouterr().out
    results = harness.main([f"--out_dir={byte_run}", f"--tasks={task}", "--num_fewshot=1"])
    assert all("\n\n" in sample["arguments"][0][0] for sample in results["samples"]["generate_until"])


@pytest.mark.heavy
def test_bad_tasks_are_explained(byte_run, local_task, tmp_path):
    lost = local_task("loglikelihood_rolling", [], "bits_per_byte")
    (tmp_path / "loglikelihood_rolling.jsonl").unlink()
    unsafe = local_task("generate_until", [{"q": "a", "a": "b"}], "exact_match", unsafe_code=True)
    for task, message in (("helaswag", "is neither a task"), (lost, "cannot load"), (unsafe, "would run code")):
        with pytest.raises(UserError, match=message):
            harness.main([f"--out_dir={byte_run}", f"--tasks={task}"])
