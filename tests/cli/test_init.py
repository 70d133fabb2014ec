"""`init` selects the correct columns, or writes no config and prints the flags that resolve the ambiguity."""

import re
import shlex
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import packtrain
from packtrain import UserError
from packtrain.cli.main import main
from tests import tiny
from tests.data.decoding import get_trained_texts, render_example

TEMPLATE_DIRECTORY = Path(packtrain.__file__).parent / "data/chat/templates"
MINIMAL_TEMPLATE = (
    "{% for message in messages %}[{{ message.role }}]{{ message.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
QUESTION = "Where is my parcel now?"
ANSWER = "It left the depot today."
RENDERED_CHAT = f"[user]{QUESTION}[assistant]«{ANSWER}»"


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    """Return the directory of a model whose chat template renders only roles and contents."""
    directory = tiny.make_model(tmp_path_factory.mktemp("chat_model"), max_position_embeddings=4096)
    Path(directory, "chat_template.jinja").write_text(MINIMAL_TEMPLATE)
    return directory


@pytest.fixture(autouse=True)
def _enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_init(chat_model, monkeypatch):
    """Return a function that runs `packtrain init` on data.csv in this process, and returns the exit status."""

    def run_init(*flags):
        monkeypatch.setattr(sys, "argv", ["packtrain", "init", chat_model, "data.csv", *flags])
        monkeypatch.setattr("packtrain.cli.arguments.begin_command", lambda: None)
        statuses = []
        monkeypatch.setattr("packtrain.cli.arguments.end_command", statuses.append)
        main()
        return statuses[0]

    return run_init


def write_table(header, row):
    """Write data.csv with three copies of `row`, replacing Q with QUESTION, A with ANSWER and # with the row number."""
    row = row.replace("Q", QUESTION).replace("A", ANSWER)
    Path("data.csv").write_text("\n".join([header, *(row.replace("#", str(index)) for index in (1, 2, 3))]))


def render_first_example():
    return re.sub(r"<\|\w+\|>", "", render_example(packtrain.preprocess("config.yml", val_set_size=0))[0])


@pytest.mark.parametrize(
    ("header", "row", "expected"),
    [
        ("text,label", "Q,shipping", f"[user]{QUESTION}[assistant]«shipping»"),
        ("label,text,label_text", "#,Q,class #", f"[user]{QUESTION}[assistant]«class 1»"),
        ("text,label", "Q,True", f"[user]{QUESTION}[assistant]«True»"),
        ("user,tweet,sentiment,source", "ann,Q,neutral,web", f"[user]{QUESTION}[assistant]«neutral»"),
        ("message,category", "Q,topic #", f"[user]{QUESTION}[assistant]«topic 1»"),
        ("system,user,assistant", "Be brief.,Q,A", "[system]Be brief." + RENDERED_CHAT),
        ("Answer,System Prompt,Question", "A,Be brief.,Q", "[system]Be brief." + RENDERED_CHAT),
        ("id,Customer message,Agent reply,date", "#,Q,A,2024-03-0#", RENDERED_CHAT),
        ("Ticket,Customer,Agent,Subject line,Agent reply,Opened", "T-#,Kim,Bo,Q,A,0#/03/2024", RENDERED_CHAT),
        ("question_id,questionText,answer_text,answered_at,source", "#,Q,A,today,https://example.org/#", RENDERED_CHAT),
        (",source,target", "#,Q,A", RENDERED_CHAT),
        ("date_of_reply,question,reply,notes,source", "today,Q,A,Q,Q", RENDERED_CHAT),
        ("instruction,input,output,text", "Q,,A,Task: Q Reply: A", RENDERED_CHAT),
        ("review,rating", "Q,#", f"[user]{QUESTION}[assistant]«1»"),
        ("question,answer", "Q,#", f"[user]{QUESTION}[assistant]«1»"),
        ("instruction,input,output", ",Q,A", RENDERED_CHAT),
        ("context,instruction,intent,response", "support,Q,track,A", RENDERED_CHAT),
        ("prompt,context,completion", "Q,Order #,A", RENDERED_CHAT.replace("[user]", "[user]Order 1\n\n")),
        ("Tale", "A", f"I«{ANSWER[1:]}»"),
        ("id,url,title,text,source", "#,https://example.org/#,Depots,A,wiki", f"I«{ANSWER[1:]}»"),
    ],
)
def test_columns_are_chosen_by_name_and_content(chat_model, header, row, expected):
    write_table(header, row)
    packtrain.init(chat_model, "data.csv")
    assert render_first_example() == expected


@pytest.mark.parametrize(
    ("header", "row", "flags"),
    [
        ("id,English,French,date", "#,Q,A,2024-03-0#", "--field_instruction English --field_output French"),
        ("text,intent,sentiment", "Q,A,neutral", "--field_instruction text --field_output intent"),
        (
            "question,Agent's answer,Bot answer",
            "Q,A,No.",
            "--field_instruction question --field_output 'Agent'\"'\"'s answer'",
        ),
        ("dialogue,note", "Q,A", "--field_instruction dialogue --field_output note"),
        ("source,summary", "Q,A", "--field_instruction source --field_output summary"),
        ("text,publisher", "Q,A", "--field_instruction text --field_output publisher"),
        ("question,evidence,answer", "Q,A,A", "--field_output answer --field_instruction question"),
        ("prompt,completion,label", "Q,A,1", "--field_output completion"),
    ],
)
def test_ambiguous_columns_write_nothing_and_print_working_flags(run_init, capsys, header, row, flags):
    write_table(header, row)
    assert run_init() == 2
    assert [path.name for path in Path().iterdir()] == ["data.csv"]
    suggestions = [shlex.split(line) for line in capsys.readouterr().err.splitlines() if line.startswith("  --")]
    assert sorted(shlex.split(flags)) in map(sorted, suggestions)
    assert not {"id", "date"} & {argument for suggestion in suggestions for argument in suggestion}
    assert run_init(*shlex.split(flags)) == 0
    assert render_first_example().replace("<|im_end|>", "") in (RENDERED_CHAT, f"{QUESTION}«{ANSWER}»")


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("id,date,source", "#,2024-03-0#,web"),
        ("question,answer", "Q,"),
        ("question,publisher", "Q,Kim"),
        ("customer,agent", "Kim Lee,Bo"),
        ("category", "billing #"),
    ],
)
def test_table_without_an_output_writes_nothing(chat_model, header, row):
    write_table(header, row)
    with pytest.raises(UserError, match="cannot tell which columns"):
        packtrain.init(chat_model, "data.csv")


def test_overrides_apply_at_every_level(run_init):
    Path("data.csv").write_text("text,intent,sentiment\nCafé?,order,neutral\n", encoding="cp1252")
    flags = "--field_output intent --format '{instruction}' --encoding cp1252 --learning_rate 1e-3 --batch_size 4"
    assert run_init(*shlex.split(flags), "--lora_target_modules", "[q_proj]", "--sequence_len", "64") == 0
    config = packtrain.check("config.yml")
    assert (config.learning_rate, config.batch_size, config.sequence_len) == (1e-3, 4, 64)
    assert (config.lora_target_modules, config.lora_target_linear) == (("q_proj",), False)
    assert render_first_example() == "[user]Café?[assistant]«order»"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"field_ouput": "a"}, 'Did you mean "field_output"'),
        ({"lerning_rate": 1}, 'Did you mean "learning_rate"'),
        ({"learning_rate": "fast"}, "learning_rate is 'fast'"),
        ({"encoding": "klingon"}, "should be a text encoding"),
        ({"format": "{question}"}, "format may contain only"),
        ({"type": "alpaca", "field_output": "a"}, "selects a field mapping"),
    ],
)
def test_bad_override_is_rejected_before_the_model_or_data_is_opened(overrides, message):
    with pytest.raises(UserError, match=message):
        packtrain.init("./no-model", "no-data.csv", **overrides)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--field_output", "intnt"], "but the columns are:\n  'text'"),
        (["--field_instruction", "text", "--field_output", "Text"], "cannot be both"),
        (["surplus"], 'unexpected argument "surplus"'),
    ],
)
def test_bad_flag_writes_nothing(run_init, capsys, flags, message):
    write_table("text,intent", "Q,track")
    assert run_init(*flags) == 2
    assert message in capsys.readouterr().err
    assert not Path("config.yml").exists()


def test_history_is_part_of_the_prompt(chat_model):
    row = {"system": "Be brief.", "query": "And at Leith?", "response": "At seven.", "history": [["Hull?", "At six."]]}
    packtrain.init(chat_model, tiny.write_rows(Path("data.jsonl"), [row]))
    expected = "[system]Be brief.[user]Hull?[assistant]«At six.»[user]And at Leith?[assistant]«At seven.»"
    assert render_first_example() == expected


def test_reply_outside_the_messages_is_not_dropped(chat_model):
    messages = [{"role": role, "content": "text"} for role in ("user", "assistant", "user")]
    with pytest.raises(UserError, match='"response" would not be trained'):
        packtrain.init(chat_model, tiny.write_rows(Path("data.jsonl"), [{"messages": messages, "response": "a"}]))


def test_system_prompt_is_separated_from_the_question_without_a_template(tiny_llama):
    write_table("system,user,assistant", "Be brief.,Q,A")
    packtrain.init(tiny_llama, "data.csv")
    assert render_first_example() == f"Be brief.\n\n{QUESTION}\n«{ANSWER}»"


def test_init_uses_all_rows_to_detect_columns_and_length(chat_model):
    rows = [{"question": f"{index}?", "answer": "a"} for index in range(5001)]
    rows += [{"question": "Last?", "context": "#" * 700, "answer": "a"}] * 5
    data = packtrain.preprocess(packtrain.init(chat_model, tiny.write_rows(Path("data.jsonl"), rows)), val_set_size=0)
    assert len(data.train) == len(rows)
    assert "#" * 700 + "\n\nLast?" in render_example(data, len(rows) - 1)[0]


def test_rows_over_model_context_are_truncated(chat_model):
    rows = [{"question": f"{index}?", "answer": "a" * 300} for index in range(20)]
    rows.append({"question": "Last?", "answer": "a" * 4200})
    data = packtrain.preprocess(packtrain.init(chat_model, tiny.write_rows(Path("data.jsonl"), rows)))
    assert (len(data.train), data.train.sizes[-1]) == (21, 4096)


def test_true_and_false_labels_in_a_table_select_kto(chat_model):
    Path("data.csv").write_text("prompt,completion,label\na,b,True\nc,d,False\n")
    assert packtrain.check(packtrain.init(chat_model, "data.csv")).rl == "kto"


@pytest.mark.parametrize("template", ["none", "plain", "chatml"])
def test_tool_data_gets_a_template_that_renders_it(chat_model, template):
    shutil.copytree(chat_model, "model", ignore=shutil.ignore_patterns("*.jinja") if template != "plain" else None)
    if template == "chatml":
        shutil.copy(TEMPLATE_DIRECTORY / "chatml.jinja", "model/chat_template.jinja")
    question = {"role": "user", "content": "q"}
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "track", "arguments": {"order": 7}}}]}
    rows = [
        {"messages": [question, {"role": "assistant", "content": "a"}]},
        {"messages": [question, call], "tools": [{"name": "track", "description": "Finds a parcel."}]},
    ]
    config = packtrain.check(packtrain.init("model", tiny.write_rows(Path("data.jsonl"), rows)))
    assert config.chat_template == (None if template == "chatml" else "chatml")
    assert re.search('Finds a parcel.*«.*"order": 7', render_example(packtrain.preprocess(config), 1)[0], re.DOTALL)


def test_template_is_replaced_if_max_bad_rows_would_drop_every_row(chat_model):
    messages = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    path = tiny.write_rows(Path("data.jsonl"), [{"messages": messages, "tools": [{"name": "track"}]}] * 2)
    assert packtrain.check(packtrain.init(chat_model, path, max_bad_rows=5)).chat_template == "chatml"


@pytest.mark.parametrize(
    "name",
    ["glaive_toolcall_en_demo.json", "reason_tool_use_demo_50.jsonl", "stock_toolcall.jsonl", "zava_retail_sft.jsonl"],
)
def test_public_tool_data_gets_a_working_config(corpus, name):
    config_path = packtrain.init("HuggingFaceTB/SmolLM2-135M-Instruct", str(corpus / "tools" / name))
    data = packtrain.preprocess(config_path)
    assert any("<tool_call>" in text for index in range(len(data.train)) for text in get_trained_texts(data, index))


def test_openai_call_ids_are_adapted_to_mistrals_template(chat_model):
    shutil.copytree(chat_model, "model")
    shutil.copy(
        Path(find_spec("trl").origin).with_name("chat_templates") / "mistral_nemo.jinja", "model/chat_template.jinja"
    )
    calls = [{"id": f"call_{name}", "function": {"name": name, "arguments": {}}} for name in ("first", "second")]
    results = [{"role": "tool", "tool_call_id": f"call_{name}", "content": name} for name in ("second", "first")]
    messages = [{"role": "user", "content": "q"}, {"role": "assistant", "tool_calls": calls}, *results]
    rows = [{"messages": [*messages, {"role": "assistant", "content": "a"}]}]
    config = packtrain.check(packtrain.init("model", tiny.write_rows(Path("data.jsonl"), rows)))
    ids = re.findall(r'id": "(\w{9})"', render_example(packtrain.preprocess(config))[-1])
    assert (config.chat_template, len(set(ids)), ids[2:]) == (None, 2, [ids[1], ids[0]])


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (f"Q: {QUESTION}\nA: {ANSWER}\n\n" * 3, f"Q: {QUESTION}\nA: {ANSWER}"),
        (f"{QUESTION}\n{ANSWER}\n\n" * 3, f"{QUESTION}\n{ANSWER}"),
        (f"User: {QUESTION}\nBot: {ANSWER}\n" * 2, (f"User: {QUESTION}\nBot: {ANSWER}\n" * 2).strip()),
        (f"{QUESTION}\n{ANSWER}\n" * 3 + f"\n{ANSWER}\n", QUESTION),
        (f"{QUESTION}\n\n{ANSWER}\n\n" * 3, QUESTION),
    ],
)
def test_related_lines_of_a_text_file_stay_in_one_example(chat_model, content, expected):
    Path("data.txt").write_text(content)
    packtrain.init(chat_model, "data.txt")
    assert re.sub("[«»]", "", render_first_example()) == expected


def test_overlong_example_is_truncated_as_in_init_validation(chat_model):
    rows = [f"{QUESTION} {index},{ANSWER * 3}" for index in range(30)]
    Path("data.csv").write_text("\n".join(["question,answer", *rows, f"{QUESTION},{ANSWER * 28}"]))
    packtrain.init(chat_model, "data.csv", model_config={"max_position_embeddings": 512})
    data = packtrain.preprocess("config.yml")
    assert (len(data.train), data.train.sizes.max()) == (31, 512)


@pytest.mark.parametrize("labels", [("true", "false"), ("1", "0")])
def test_undesirable_labels_require_explicit_flag(chat_model, run_init, labels):
    Path("data.csv").write_text(f"question,Agent reply,label\n{QUESTION},{ANSWER},{labels[0]}\nHi?,No.,{labels[1]}\n")
    with pytest.raises(UserError, match="--rl kto\n  --field_output 'Agent reply'"):
        packtrain.init(chat_model, "data.csv")
    assert not run_init("--rl", "kto")
    assert render_first_example() == RENDERED_CHAT
    assert packtrain.preprocess("config.yml").train.desirable_mask.tolist() == [True, False]
