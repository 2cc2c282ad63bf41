import shutil
import subprocess

import pytest
from support.scripted import write_scripted_gguf
from support.server import serve

DEBUG = {"return_prompt": True, "return_snippets": True}


def complete(server, language="python", debug=DEBUG, **segments):
    body = {"language": language, "segments": segments, "debug_options": debug}
    answer = server.post("/v1/completions", body)
    assert answer.status == 200, answer.data
    return answer.json


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize("headers", [["-H", "Content-Type: application/json"], []])
def test_curl(scripted, headers):
    body = r"""{"language": "python",
      "segments": {"prefix": "def fib(n):", "suffix": "\n        return fib(n - 1) + fib(n - 2)"}}"""  # noqa: E501
    url = f"http://localhost:{scripted.port}/v1/completions"
    command = ["curl", "-sSf", "--noproxy", "*", url, *headers, "-d", body]
    output = subprocess.run(command, capture_output=True, check=True, text=True).stdout
    assert output.startswith('{"id":"cmpl-')
    assert output.endswith(
        r'"choices":[{"index":0,"text":"one()\n    two()\n  three()"}],"mode":"standard"}'
    )


def test_only_a_known_language_stops_at_its_definitions(scripted):
    assert complete(scripted, "yaml", prefix="a")["choices"][0]["text"].endswith("\ndef four")


def test_the_prompt_has_a_suffix_even_if_the_request_has_none(scripted):
    prompt = complete(scripted, prefix="a", suffix=None)["debug_data"]["prompt"]
    assert prompt == "<|fim_prefix|>a<|fim_suffix|>\n<|fim_middle|>"


def test_crlf_is_lf_for_the_model_and_crlf_again_for_the_editor(scripted):
    reply = complete(scripted, prefix="a\r\nb", suffix="\r\nc")
    assert reply["debug_data"]["prompt"] == "<|fim_prefix|>a\nb<|fim_suffix|>\nc<|fim_middle|>"
    assert reply["choices"][0]["text"] == "one()\r\n    two()\r\n  three()"


def test_snippets_become_comments_while_they_fit(scripted):
    def snippet(name, body):
        return {"filepath": name, "body": body, "score": 0.5}

    segments = {
        "prefix": "x",
        "declarations": [snippet("a.go", "1\r\n2"), snippet("big", "é" * 384), snippet("no", "3")],
        "relevant_snippets_from_recently_opened_files": [snippet("c.go", "5")],
        "relevant_snippets_from_changed_files": [snippet("b.go", "4\n")],
    }
    data = complete(scripted, "go", **segments)["debug_data"]
    comments = "// Path: a.go\n// 1\n// 2\n//\n// Path: b.go\n// 4\n//\n// Path: c.go\n// 5\n"
    assert data["prompt"].startswith(f"<|fim_prefix|>{comments}x<|fim_suffix|>")
    assert [snippet["filepath"] for snippet in data["snippets"]] == ["a.go", "b.go", "c.go"]
    assert complete(scripted, "json", **segments)["debug_data"]["snippets"] == []
    disabled = DEBUG | {"disable_retrieval_augmented_code_completion": True}
    assert complete(scripted, "go", disabled, **segments)["debug_data"]["snippets"] == []


def test_a_long_file_keeps_its_markers_and_the_code_at_the_cursor(scripted):
    reply = complete(scripted, prefix="far\n" * 9000 + "left.", suffix="right" + "\nfar" * 9000)
    prompt = reply["debug_data"]["prompt"]
    assert prompt.startswith("<|fim_prefix|>")
    assert "left.<|fim_suffix|>right" in prompt
    assert len(prompt) < 1100
    assert reply["truncated"] and "truncated" not in complete(scripted, prefix="near")


def test_a_raw_prompt_is_used_as_it_is(scripted):
    reply = scripted.post("/v1/completions", {"debug_options": {"raw_prompt": "Hi!"}}).json
    assert reply["choices"][0]["text"] == "Hello é"
    assert "debug_data" not in reply


def test_without_infill_tokens_the_prefix_is_continued(tmp_path):
    script = {"(": ["x)", "\n\n", "more"]}
    with serve(write_scripted_gguf(tmp_path / "plain.gguf", script, infill=False)) as server:
        assert any("plain has no infill tokens" in line for line in server.log)
        reply = complete(server, prefix="<|im_end|>f(", suffix="unused")
        assert (reply["debug_data"]["prompt"], reply["choices"][0]["text"]) == (
            "<|im_end|>f(",
            "x)",
        )
        assert complete(server, prefix="")["choices"][0]["text"] == ""
        assert complete(server, prefix="far\n" * 9000)["truncated"] and "truncated" not in reply
        refusal = server.post("/infill", {"input_prefix": "", "input_suffix": ""})
        assert refusal.status == 400
        assert "no infill tokens" in refusal.json["error"]["message"]


def test_what_a_plug_in_asks_besides(scripted):
    health = scripted.get("/v1/health").json
    assert (health["status"], health["model"], health["chat_model"]) == ("ok", *["scripted"] * 2)
    assert health["version"]["git_describe"]
    assert scripted.get("/v1beta/server_setting").json == {"disable_client_side_telemetry": True}
    event = {"type": "select", "completion_id": "cmpl-1", "choice_index": 0, "elapsed": 5}
    answer = scripted.post("/v1/events?select_kind=line", event)
    assert (answer.status, answer.data) == (200, b"")
