"""The `packtrain inference` command."""

import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from packtrain import api
from packtrain.cli.arguments import parse_bool_flag, parse_overrides, run_command
from packtrain.errors import UserError
from packtrain.utils.logging import escape_control_characters, format_table

if TYPE_CHECKING:
    from packtrain.generation.engine import Completion
    from packtrain.results.inference_session import InferenceSession

_BENCHMARK_PROMPT = "Explain in a few sentences why the sky is blue."


def inference(
    config: str,
    *extra: str,
    prompt: str | None = None,
    input: str | None = None,
    benchmark: bool = False,
    checkpoint: str | None = None,
    **options: str,
) -> None:
    """Chat with the trained model, using the prompt format that it was trained with.

    Decoding is greedy unless --temperature is set. The other generation options are --top_p, --top_k, --min_p, --stop,
    --samples, --system, --max_new_tokens, --max_input_tokens and --parallel.

    Override any config key with --key value.

    Args:
        config: The path of the YAML config.
        prompt: Generate a completion for this prompt, instead of starting an interactive chat.
        input: Generate completions for each row of this JSONL or JSON file, and print them with the row as JSONL.
        benchmark: Measure throughput and latency at several batch sizes, using --prompt or --input if given.
        checkpoint: The model to load, which is base, a checkpoint's step number or a model directory. The default is
            the final model.
    """
    is_benchmark = parse_bool_flag("benchmark", benchmark)
    if prompt is not None and input:
        raise UserError("--prompt and --input are both given. Keep one.")
    rows = _read_rows(input) if input else [("--prompt", _BENCHMARK_PROMPT if prompt is None else prompt)]
    # These are passed as typed instead of being parsed as YAML, unless they are a JSON list of strings.
    text_options = {
        key: options.pop(key) for key in ("system", "stop") if key in options and not options[key].startswith('["')
    }
    overrides = ({"max_new_tokens": 64} if is_benchmark else {}) | parse_overrides(extra, options) | text_options
    session = api.inference(config, checkpoint=checkpoint, **overrides)

    if is_benchmark:
        print(format_table(session.run_benchmark(rows)), "Latencies are in seconds.", sep="\n")
    elif input:
        for (_, row), completions in zip(rows, session.iter_completions(rows), strict=True):
            input_fields = row if isinstance(row, dict) else {"prompt" if isinstance(row, str) else "messages": row}
            output_fields = {
                "answers": [completion.text for completion in completions],
                "stopped": [completion.stopped for completion in completions],
            }
            print(json.dumps(input_fields | output_fields), flush=True)
    elif prompt is None:
        _run_chat(session)
    else:
        for _ in range(session.sampling_params.samples):
            _finish_completion(session.ask(prompt, _print_text))


def _read_rows(file_name: str) -> list[tuple[str, Any]]:
    """Return the rows of the JSON or JSONL file `file_name`, each with its `file:line` location."""
    from packtrain.data.readers.json import read_json, read_jsonl

    read_file = read_json if file_name.lower().endswith(".json") else read_jsonl
    try:
        with Path(file_name).expanduser().open("rb") as file:
            rows = [(f"{file_name}:{line_number}", value) for line_number, value in read_file(file, file_name)]
    except OSError as error:
        raise UserError(f"cannot read the input file: {error.strerror}.", file_name) from None
    for location, value in rows:
        if isinstance(value, Exception):
            raise UserError(str(value), location)
    if not rows:
        raise UserError("the input file has no rows.", file_name)
    return rows


def _run_chat(session: "InferenceSession") -> None:
    with suppress(ImportError):
        # Importing readline adds line editing and history to `input`.
        import readline  # noqa: F401

    history_hint = (
        "/clear resets the conversation"
        if session.prompt_builder.supports_multi_turn
        else "prompts are independent, as in training"
    )
    print(f"Ctrl-C stops generation, Ctrl-D exits, and {history_hint}.", file=sys.stderr)
    messages: list[dict[str, str]] = []
    with suppress(EOFError):
        while True:
            text = input("> " if sys.stdin.isatty() else "")
            if text.strip() == "/clear":
                messages.clear()
            elif text.strip():
                try:
                    prompt_messages = [*messages, {"role": "user", "content": text}]
                    completion = session.continue_chat(prompt_messages, _print_text)
                    _finish_completion(completion)
                    messages = [*prompt_messages, {"role": "assistant", "content": completion.text}]
                except KeyboardInterrupt:
                    print()
                except UserError as error:
                    print(f"error: {error}", file=sys.stderr)


def _print_text(text: str) -> None:
    print(escape_control_characters(text), end="", flush=True)


def _finish_completion(completion: "Completion") -> None:
    print(flush=True)
    if not completion.stopped:
        print(f"(truncated after {completion.tokens} tokens)", file=sys.stderr)


if __name__ == "__main__":
    run_command(inference, "packtrain inference")
