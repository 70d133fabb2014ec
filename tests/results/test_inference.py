import json

import pytest
import torch

import packtrain
from tests import families, processes, reference, tiny


def generate_texts(session, prompts):
    return [
        [answer.text for answer in answers]
        for answers in session.iter_completions(("here", prompt) for prompt in prompts)
    ]


def test_generation_stops_streams_and_respects_limits(chats):
    packtrain.train(chats)
    chunks = []
    answer = packtrain.inference(chats).ask("2?", chunks.append)
    assert (answer.text, answer.stopped, "".join(chunks)) == ("two é. end", True, "two é. end")
    assert len(chunks) > 3 and "\ufffd" not in "".join(chunks)

    chunks.clear()
    assert packtrain.inference(chats, stop=[". e", "zzz"]).ask("3?", chunks.append).text == "".join(chunks) == "three é"
    truncated = packtrain.inference(chats, max_new_tokens=2).ask("1?")
    assert (truncated.tokens, truncated.stopped) == (2, False)

    user_messages = [{"role": "user", "content": "4?"}]
    rows = [
        "1?",
        user_messages,
        {"messages": [*user_messages, {"role": "assistant", "content": "wrong"}]},
        {"prompt": "6?"},
    ]
    actual = generate_texts(packtrain.inference(chats, parallel=3), rows)
    assert actual == [[f"{word} é. end"] for word in ("one", "four", "four", "six")]

    limited_session = packtrain.inference(chats, max_input_tokens=30)
    with pytest.raises(packtrain.UserError, match=r"here: the prompt has \d+ tokens, and the limit is 30"):
        generate_texts(limited_session, ["1?", "long " * 30])
    assert (
        limited_session.continue_chat([*user_messages, {"role": "assistant", "content": "x" * 40}, *user_messages]).text
        == "four é. end"
    )


def test_batched_generation_matches_unbatched_transformers(config, tmp_path):
    config |= {"adapter": "lora", "lora_target_linear": True, "max_steps": 2, "sequence_len": 250}
    rows = [{"instruction": "the " * count, "input": "x" * (count % 2), "output": "a"} for count in range(1, 4)]
    config["datasets"] = [{"path": tiny.write_rows(tmp_path / "rows.jsonl", rows)}]
    model, tokenizer = (
        reference.load_reference_model(config["base_model"], packtrain.train(config)),
        tiny.make_tokenizer(),
    )
    expected = []
    for (branch,) in packtrain.preprocess(config).train:
        prompt = torch.tensor(branch.ids[: branch.loss_mask.argmax()])[None].long()
        expected.append([tokenizer.decode(model.generate(prompt, max_new_tokens=6)[0, prompt.shape[1] :])])
    assert generate_texts(packtrain.inference(config, max_new_tokens=6), rows) == expected
    # If run.json does not record the format, it is detected from the data.
    record = reference.read_run_record(config["output_dir"])
    (tmp_path / "out/run.json").write_text(json.dumps({key: record[key] for key in record if key != "data"}))
    assert generate_texts(packtrain.inference(config, max_new_tokens=6), rows) == expected


def test_sampling_options_control_generation(chats):
    def sample_texts(**options):
        (answers,) = generate_texts(packtrain.inference(chats, checkpoint="base", max_new_tokens=3, **options), ["1?"])
        return answers

    high_temperature = {"temperature": 5, "samples": 6}
    assert len(set(sample_texts(**high_temperature))) > 3
    assert (
        sample_texts(**high_temperature) == sample_texts(**high_temperature) != sample_texts(**high_temperature, seed=1)
    )
    for greedy_options in ({"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}):
        assert set(sample_texts(**high_temperature, **greedy_options)) == set(sample_texts())
    for options, message in (({"samples": 2}, "^samples needs a temperature"), ({"top_p": 2}, "^top_p is 2")):
        with pytest.raises(packtrain.UserError, match=message):
            sample_texts(**options)


def test_benchmark_reports_each_batch_size(chats):
    rows = packtrain.inference(chats, checkpoint="base", max_new_tokens=3, parallel=3).run_benchmark([("", "1?")])
    assert [row["batch"] for row in rows] == [1, 2, 3]
    assert all(0 < row["first token"] <= row["p50"] <= row["p90"] <= row["p99"] and row["tokens/s"] for row in rows)


@pytest.mark.slow
def test_inference_command_supports_chat_and_batch_modes(chats, tmp_path):
    config_path = processes.write_config(tmp_path / "config.yml", chats)
    packtrain.train(config_path)
    assert (
        processes.run_packtrain("inference", config_path, input="5?\n\n/clear\n6?\n").stdout
        == "five é. end\nsix é. end\n"
    )
    rows = tmp_path / "ask.json"
    rows.write_text(json.dumps([{"prompt": "1?", "id": 7}], indent=2))
    with pytest.raises(packtrain.UserError, match='needs a "prompt"'):
        packtrain.inference(config_path).ask({"prompt": None})
    line = json.loads(processes.run_packtrain("inference", config_path, "--input", rows, "--stop", ".").stdout)
    assert line == {"prompt": "1?", "id": 7, "answers": ["one é"], "stopped": [True]}


@pytest.mark.parametrize("layout", ["Say: {instruction}", "{system} / {instruction}"])
def test_mapped_chat_format_applies_to_all_prompt_types(chats, tmp_path, layout):
    mapping = {"as_chat": True, "field_instruction": "ask", "format": layout, "system_prompt": "be brief"}
    chats["datasets"] = [
        {"path": tiny.write_rows(tmp_path / "a.jsonl", [{"ask": "q", "output": "a"}]), "type": mapping}
    ]
    (branch,), prompts = (
        packtrain.preprocess(chats).train[0],
        packtrain.inference(chats, checkpoint="base").prompt_builder,
    )
    for row in ({"ask": "q"}, {"prompt": "q"}, [{"role": "user", "content": "q"}]):
        assert prompts.encode_prompt(row) == branch.ids[: branch.loss_mask.argmax()].tolist()


def test_long_chat_drops_the_oldest_exchange_and_keeps_the_system_message(chats, monkeypatch):
    roles = ["system", "user", "assistant", "user", "assistant", "user"]
    messages = [{"role": role, "content": str(index) * 9} for index, role in enumerate(roles)]
    expected = [messages[0], *messages[3:]]
    token_count = len(packtrain.inference(chats, checkpoint="base").prompt_builder.encode_prompt(expected))
    session = packtrain.inference(chats, checkpoint="base", max_input_tokens=token_count)
    monkeypatch.setattr(session, "ask", lambda prompt, show: prompt)
    assert session.continue_chat(messages) == expected


def test_answer_length_near_context_limit_is_independent_of_batching(chats, tmp_path):
    """GPT-2 has learned position embeddings, so a sequence beyond the limit would raise IndexError."""
    chats["base_model"] = families.make_family_model(tmp_path / "base", "GPT-2", max_position_embeddings=48)
    session = packtrain.inference(chats, checkpoint="base", max_new_tokens=12, parallel=3)
    prompts = ["1", "1" * 36, "1" * 33]
    expected = [session.ask(prompt) for prompt in prompts]
    actual = [answer for (answer,) in session.iter_completions(("", prompt) for prompt in prompts)]
    assert [answer.text for answer in actual] == [answer.text for answer in expected]
    budgets = [min(12, 48 - len(session.prompt_builder.encode_prompt({"prompt": prompt}))) for prompt in prompts]
    assert [answer.tokens for answer in actual] == budgets and len(set(budgets)) == 3
