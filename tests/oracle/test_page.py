"""The page at /, in headless Chromium, against a server whose model's answers are known."""

import re
import shutil

import pytest
from support.oracles import absent, require_modules
from support.scripted import write_scripted_gguf
from support.server import serve, wait_for

pytestmark = pytest.mark.oracle

MARKUP = ["<img src=x onerror=alert(1)>", "<b>bold</b> &amp;", " é😀"]
SCRIPT = {
    "?": ["Paris", " it is."],
    "<": MARKUP,
    "~": ["<think>", "Let me see.", "</think>", "Seen."],
    "!": [" and on", " and on"],
    "<|fim_middle|>": [" a < b", " or <i>c"],  # The space before the cursor is healed.
    "=": [" first()", "\n    second()", "\nthird()"],
}


@pytest.fixture(scope="module")
def browser():
    require_modules("playwright")
    program = shutil.which("chromium") or absent("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def expect(browser):
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    return expect


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "scripted.gguf"
    with serve(write_scripted_gguf(path, SCRIPT, context=1 << 17)) as server:
        yield server


@pytest.fixture(scope="module")
def plain_server(tmp_path_factory):
    """With a key, a short context and no infill tokens."""
    path = tmp_path_factory.mktemp("page") / "plain.gguf"
    model = write_scripted_gguf(path, SCRIPT, infill=False, context=128)
    with serve(model, "--api-key", "sesame") as server:
        yield server


@pytest.fixture
def tab(browser):
    """No test may see an exception, a breach of the content policy, or a call to another host."""
    page, faults, origins = browser.new_page(), [], set()
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
    page.on("request", lambda request: origins.add(request.url.split("/")[2]))
    yield page
    page.close()
    assert not faults
    assert len(origins) == 1


@pytest.fixture
def page(tab, server, expect):
    tab.goto(server.url)
    expect(tab.locator("#model")).to_contain_text("scripted")
    return tab


@pytest.fixture
def plain_page(tab, plain_server, expect):
    tab.goto(plain_server.url)
    give_key(tab, "sesame")
    expect(tab.locator("#model")).to_contain_text("plain")
    return tab


def give_key(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Connect").click()


def say(page, text):
    page.get_by_label("Message").fill(text)
    with page.expect_request("**/chat/completions") as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json["messages"]


def answers(page):
    return page.locator('.assistant[aria-busy="false"] .text')


def code_box(page):
    return page.get_by_role("textbox", name="Code")


def test_a_conversation_is_remembered_and_comes_from_the_cache(page, expect):
    question = "Which city is the capital of France, if you please" * 3 + "?"
    say(page, question)
    expect(answers(page)).to_have_text(["Paris it is."])
    expect(page.locator("#reuse")).to_have_text(re.compile(r"^0 of \d+$"))
    assert say(page, "Sure?") == [
        {"role": "user", "content": question},
        {"role": "assistant", "content": "Paris it is."},
        {"role": "user", "content": "Sure?"},
    ]
    expect(answers(page)).to_have_count(2)
    expect(page.locator("#reuse")).to_have_text(re.compile(r"^1\d\d of 1\d\d$"))
    page.get_by_role("button", name="New chat").click()
    assert say(page, "Now?") == [{"role": "user", "content": "Now?"}]
    expect(answers(page)).to_have_count(1)


def test_markup_stays_text(page, expect):
    say(page, "<u>mine</u><")
    expect(answers(page)).to_have_text(["".join(MARKUP)])
    expect(page.locator(".user .text")).to_have_text("<u>mine</u><")
    assert page.locator("img, b, u").count() == 0


def test_reasoning_is_folded_away(page, expect):
    say(page, "Hm~")
    expect(answers(page)).to_have_text(["Seen."])
    expect(page.get_by_text("Let me see.")).to_be_hidden()
    page.locator(".assistant").get_by_text("Reasoning").click()
    expect(page.get_by_text("Let me see.")).to_be_visible()


def test_an_answer_streams_with_its_speed_until_it_is_stopped(page, server, expect):
    seen = len(server.log)
    say(page, "Go!")
    expect(page.locator('.assistant[aria-busy="true"]')).to_contain_text("and on and on")
    expect(page.locator("#speed")).to_have_text(re.compile(r"^[1-9]\d*\.\d$"))
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_text("Stopped.")).to_be_visible()
    wait_for(lambda: any("/v1/chat/completions 499" in line for line in server.log[seen:]))
    expect(page.get_by_role("button", name="Send")).to_be_visible()


def test_tab_accepts_a_suggestion_between_prefix_and_suffix(page, expect):
    box = code_box(page)
    box.fill("if :\n    pass")
    page.keyboard.press("Escape")
    box.evaluate("box => box.setSelectionRange(2, 2)")
    with page.expect_request(lambda r: "if " in (r.post_data or "") and "infill" in r.url):
        page.keyboard.press("Delete")
        page.keyboard.type(" ")
    expect(page.get_by_role("status")).to_have_text("Suggestion: a < b or <i>c")
    assert page.locator(".editor pre").text_content() == "if a < b or <i>c:\n    pass"
    expect(box).to_have_value("if :\n    pass")
    page.keyboard.press("Tab")
    expect(box).to_have_value("if a < b or <i>c:\n    pass")
    expect(box).to_be_focused()


@pytest.mark.parametrize("key", ["Escape", "ArrowLeft"])
def test_a_suggestion_is_dismissed_and_then_tab_leaves_the_box(page, expect, key):
    code_box(page).fill("if ")
    expect(page.locator("#ghost")).to_have_text("a < b or <i>c")
    page.keyboard.press(key)
    expect(page.locator("#ghost")).to_be_empty()
    page.keyboard.press("Tab")
    expect(code_box(page)).not_to_be_focused()
    expect(code_box(page)).to_have_value("if ")


def test_typing_aborts_the_request_for_a_stale_suggestion(page, expect):
    page.route("**/infill", lambda route: None, times=1)  # It is never answered.
    with page.expect_request("**/infill") as stale:
        code_box(page).fill("if")
    with page.expect_event("requestfailed") as failed:
        page.keyboard.type(" ")
    assert (failed.value, failed.value.failure) == (stale.value, "net::ERR_ABORTED")
    expect(page.locator("#ghost")).to_have_text("a < b or <i>c")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_enter_keeps_the_indentation_and_the_cursor_in_view(page, expect):
    code_box(page).fill(text := "x\n" * 100 + "\t y")
    for _ in range(4):
        page.keyboard.press("Enter")
    expect(code_box(page)).to_have_value(text + "\n\t " * 4)
    expect(page.locator("#ghost")).to_have_text("a < b or <i>c")
    expect(page.locator("#ghost")).to_be_in_viewport()


def test_without_infill_tokens_the_prefix_is_continued_to_the_end_of_its_block(plain_page, expect):
    expect(plain_page.get_by_text("before the cursor")).to_be_visible()
    code_box(plain_page).fill("def f():\n    x =")
    expect(plain_page.get_by_role("status")).to_contain_text("second()")
    plain_page.get_by_role("button", name="Accept").click()
    expect(code_box(plain_page)).to_have_value("def f():\n    x = first()\n    second()")


def test_the_key_is_asked_for_until_it_is_right(tab, plain_server, expect):
    for wrong in ("barley", "sésame 🔑"):
        tab.goto(plain_server.url)
        give_key(tab, wrong)
        expect(tab.get_by_role("alert")).to_have_text("That API key is wrong.")
    give_key(tab, "sesame")
    expect(tab.get_by_label("API key")).to_be_hidden()
    expect(tab.get_by_role("alert")).to_have_count(0)
    say(tab, "Open?")
    expect(answers(tab)).to_have_text(["Paris it is."])


def test_a_refused_message_is_explained_and_not_lost(plain_page, expect):
    say(plain_page, text := "x" * 200)
    expect(plain_page.get_by_role("alert")).to_contain_text("context of 128")
    expect(plain_page.get_by_label("Message")).to_have_value(text)
    assert say(plain_page, "Shorter?") == [{"role": "user", "content": "Shorter?"}]
    expect(plain_page.get_by_role("alert")).to_have_count(0)


def test_a_server_that_has_gone_is_reported(page, expect):
    page.context.set_offline(True)
    say(page, "Anyone?")
    code_box(page).fill("if ")
    expect(page.get_by_role("alert")).to_have_text(["The server cannot be reached."] * 2)
