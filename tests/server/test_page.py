"""The chat page, in headless Chromium."""

import re
import shutil

import pytest
from playwright.sync_api import Error, expect, sync_playwright

import citric_rs
import scripted

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("needs Chromium, as `chromium`")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program) as browser,
    ):
        yield browser


@pytest.fixture
def page(browser):
    errors = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert errors == []


def ask(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def exchange(page, text):
    """Asks, and returns the body of the last request once the reply has ended."""
    requests = []
    page.on("request", record := lambda request: requests.append(request))
    ask(page, text)
    expect(page.locator(".turn").last).to_have_attribute("aria-busy", "false")
    page.remove_listener("request", record)
    return requests[-1].post_data_json


def contents(body):
    return [message["content"] for message in body["messages"]]


def test_text_stays_text_and_nothing_comes_from_outside(page, serve, saying):
    markup = "<img src=x onerror=\"document.title='ran'\">"
    served, requests = serve(saying([markup, "<b>x</b>", "</s>"])), []
    page.on("request", lambda request: requests.append(request))
    page.goto(served.url)
    for turn in range(2):
        ask(page, "<i>hello</i>")
        expect(page.locator(".assistant p").nth(turn)).to_have_text(f"{markup}<b>x</b>")
        expect(page.get_by_role("button", name="Send")).to_be_visible()
    expect(page.locator(".assistant small").first).to_contain_text("tokens/s")
    assert page.locator("main img, main b, main i").count() == 0 and page.title() == "citric-rs"
    assert all(request.url.startswith(served.url) for request in requests)
    assert [it["role"] for it in requests[-1].post_data_json["messages"]] == [
        "user",
        "assistant",
        "user",
    ]


def test_a_key_is_asked_for_and_the_stop_button_frees_the_engine(page, serve, saying):
    served = serve(saying(["x", "▁lime"], context=1 << 20), api_key="lemon")
    page.goto(served.url)
    ask(page, "hello")
    expect(page.locator(".error")).to_contain_text("API key")
    page.get_by_label("API key").fill("lemon")
    ask(page, "hello")
    expect(page.locator(".assistant p").last).to_contain_text("x lime")
    page.get_by_role("button", name="Stop").click()
    served.wait_until(lambda usage: usage["running"] == 0)
    expect(page.get_by_role("button", name="Send")).to_be_visible()

    ask(page, "more")
    expect(page.locator(".reply").nth(1)).to_contain_text("x lime")
    page.reload()
    served.wait_until(lambda usage: usage["running"] == 0)
    expect(page.locator("#model")).to_have_text("tiny")
    expect(page.locator(".reply")).to_contain_text(["x lime", "x lime"])
    expect(page.locator(".assistant small")).to_contain_text(["Stopped", "Stopped"])
    assert "lemon" not in page.evaluate("JSON.stringify(localStorage)")


def test_thinking_settings_and_the_chat_survive_a_reload(page, serve, saying):
    reply = ["<think><b>hm</b>", "</think>", "**so**", "</s>"]
    served = serve(saying(reply, template="{# <think> #}" + scripted.TEMPLATE))
    page.goto(served.url)
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("System prompt").fill("Be </textarea> brief.")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Top k").fill("")
    page.get_by_label("Top p").fill("7")
    ask(page, "one")
    expect(page.get_by_label("Top p")).to_be_focused()
    page.get_by_label("Top p").fill("0.5")
    exchange(page, "one")
    page.get_by_label("Message").fill("unsent")

    page.reload()
    expect(page.get_by_label("Message")).to_have_value("unsent")
    expect(page.locator(".reply strong")).to_have_text("so")
    expect(page.get_by_text("<b>hm</b>")).to_be_hidden()
    page.locator("summary").click()
    expect(page.get_by_text("<b>hm</b>")).to_be_visible()
    body = exchange(page, "two")
    assert contents(body) == ["Be </textarea> brief.", "one", "**so**", "two"]
    assert (body["temperature"], body["top_p"], "top_k" in body) == (0, 0.5, False)
    with page.expect_request("**/completions") as again:
        page.get_by_role("button", name="Retry").click()
    assert again.value.post_data_json == body
    expect(page.locator(".turn").last).to_have_attribute("aria-busy", "false")

    other = page.context.new_page()
    other.goto(served.url)
    expect(other.locator(".user")).to_have_text(["one", "two"])
    other.get_by_role("button", name="New chat").click()
    other.reload()
    page.reload()
    assert (other.locator(".turn").count(), page.locator(".turn").count()) == (0, 2)


def test_damaged_or_full_storage_does_not_stop_the_chat(page, serve, saying):
    page.add_init_script("""
        localStorage["citric-rs.turns"] = '[{"reply": 1}, null]';
        localStorage["citric-rs.settings"] = "{";
        Storage.prototype.setItem = () => { throw new DOMException("", "QuotaExceededError"); };
    """)
    page.goto(serve(saying(["x", "</s>"])).url)
    assert contents(exchange(page, "one")) == ["one"]
    expect(page.locator(".reply")).to_have_text("x")
    expect(page.get_by_role("status")).to_contain_text("a reload will lose this chat")


@pytest.mark.parametrize("limit", [{"context": 256}, {"kv_budget": 24 << 10}], ids=str)
def test_a_full_context_drops_the_oldest_turns_with_a_note(page, serve, tmp_path, limit):
    with citric_rs.load(scripted.write(tmp_path, ["x", "</s>"]), threads=1, **limit) as llm:
        page.goto(serve(llm).url)
        questions = [letter * (llm.engine.capacity() // 5) for letter in "abcde"]
        sent = [contents(exchange(page, question))[::2] for question in questions]
        dropped = page.locator(".dropped").count()
        assert 0 < dropped < 4 and sent[-1] == questions[dropped:]
        expect(page.locator(".reply")).to_have_text(["x"] * 5)
        expect(page.get_by_text(re.compile("oldest turn.* dropped")).first).to_be_visible()

        exchange(page, "q" * 1000)
        expect(page.locator(".error").last).to_contain_text(re.compile("too long|never fit"))
        expect(page.get_by_label("Message")).to_have_value("q" * 1000)
        page.reload()
        assert page.locator(".dropped").count() == dropped
        assert contents(exchange(page, "f"))[-3:] == [questions[-1], "x", "f"]


# The HTML of a rendering, without what every link or code block has.
RENDER = """(text) => {
    const root = element("div", renderMarkdown(text));
    for (const code of root.querySelectorAll(".code")) code.replaceWith(code.lastChild);
    for (const link of root.querySelectorAll("a"))
        for (const name of ["title", "target", "rel"]) link.removeAttribute(name);
    return root.innerHTML.replaceAll(' class="left"', "");
}"""

MARKDOWN = {
    "# a #\n###### b\n#c": "<h1>a</h1><h6>b</h6><p>#c</p>",
    "a\n===\nb\nc\n\n* * *": "<h1>a</h1><p>b\nc</p><hr>",
    "*a* __b__ ***c*** ~~d~~": "<p><em>a</em> <strong>b</strong> "
    "<em><strong>c</strong></em> <del>d</del></p>",
    "**a *b*** *c (**d**)*": "<p><strong>a <em>b</em></strong> <em>c (<strong>d</strong>)</em></p>",
    "**Note:** 是**酸**的": "<p><strong>Note:</strong> 是<strong>酸</strong>的</p>",
    "a_b_c 2*3*4 a * b ~5 **open": "<p>a_b_c 2*3*4 a * b ~5 **open</p>",
    r"\*a\* `*b*` `` ` `` `c": "<p>*a* <code>*b*</code> <code>`</code> `c</p>",
    "````md\n```\n\t# a\n````\nb": "<pre><code>```\n\t# a</code></pre><p>b</p>",
    "    a\n\n```\n<open>": "<pre><code>a</code></pre><pre><code>&lt;open&gt;</code></pre>",
    "a:\n- b\n  - c\n\n- d\n3. e": "<p>a:</p><ul><li><p>b</p><ul><li><p>c</p></li></ul></li>"
    '<li><p>d</p></li></ul><ol start="3"><li><p>e</p></li></ol>',
    "1. a\n   ```\n   b\n   ```": '<ol start="1"><li><p>a</p><pre><code>b</code></pre></li></ol>',
    "> a\n> > b": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>",
    "| a | b |\n|---|--:|\n| `\\|` | c | d |": '<figure class="table"><table><thead><tr><th>a</th>'
    '<th class="right">b</th></tr></thead><tbody><tr><td><code>|</code></td>'
    '<td class="right">c | d</td></tr></tbody></table></figure>',
    '[*a*](URL/b_(c) "d")': '<p><a href="URL/b_(c)"><em>a</em></a></p>',
    "(URL/a_b_). <URL/c>": '<p>(<a href="URL/a_b">URL/a_b</a>_). <a href="URL/c">URL/c</a></p>',
    "[URL/a](URL/b) ![](URL/c)": '<p><a href="URL/b">URL/a</a> <a href="URL/c">URL/c</a></p>',
    "[a [b](URL/c)](URL/d)": '<p>[a <a href="URL/c">b</a>](URL/d)</p>',
}


def test_markdown(page, serve, saying):
    url = serve(saying(["x"])).url
    page.goto(url)
    rendered = {text: page.evaluate(RENDER, text.replace("URL", url)) for text in MARKDOWN}
    assert rendered == {text: html.replace("URL", url) for text, html in MARKDOWN.items()}


def test_hostile_markdown_runs_and_fetches_nothing(page, serve, saying):
    bait = serve(saying(["x"])).url
    as_text = [
        "[a](javascript:document.title='ran') [b](JaVaScRiPt:alert(1)) [c](\x01javascript:1)",
        "[d](data:text/html,x) [e](/metrics) <javascript:1> [f](java&#115;cript:1)",
        "<script>document.title='ran'</script><svg onload=alert(1)><style>*{color:red}</style>",
        "<iframe src=/health></iframe><meta http-equiv=refresh content=0><form id=composer>",
    ]
    reply = [
        *as_text,
        f'![g]({bait}/pixel) [h]({bait}/"onclick="alert(1))',
        "```<img src=/health>\n</code></pre><img src=/health>\n```",
    ]
    served, requests = serve(saying(["\n\n".join(reply), "</s>"])), []
    page.on("request", lambda request: requests.append(request.url.removeprefix(served.url)))
    policy = page.goto(served.url).headers["content-security-policy"]
    exchange(page, "hi")
    assert page.locator(".reply > p").all_text_contents() == [*as_text, "g h"]
    tags = page.locator(".reply *").evaluate_all("(all) => all.map((it) => it.localName)")
    assert set(tags) == {"p", "a", "figure", "figcaption", "span", "button", "pre", "code"}
    links = page.locator(".reply a").evaluate_all("(all) => all.map((it) => [it.href, it.rel])")
    assert links == [
        [f"{bait}/{path}", "noopener noreferrer"] for path in ("pixel", "%22onclick=%22alert(1)")
    ]
    assert set(requests) == {"/", "/v1/models", "/v1/chat/completions"}
    assert page.title() == "citric-rs" and "unsafe" not in policy
    with pytest.raises(Error, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>x</b>'")


def test_hostile_markdown_takes_linear_time_and_stays_shallow(page, serve, saying):
    """Each takes milliseconds. In quadratic time it would take minutes."""
    page.goto(serve(saying(["x"])).url)
    measure = """([start, unit, end]) => {
        const depth = (node) => 1 + [...node.children].reduce((m, it) => Math.max(m, depth(it)), 0);
        const text = start + unit.repeat(200_000 / unit.length) + end;
        const began = performance.now();
        const root = element("div", renderMarkdown(text));
        return [performance.now() - began, depth(root)];
    }"""
    for shape in [
        *[("a", unit, "a") for unit in ("[", "](", '](a "', " ", "`", "\\", " *a", "<http:", "|")],
        *[("", unit, "a") for unit in (">", "- ", "1. ", "-", "`", "\n", "a|\n", " " * 99 + "#")],
        *[("# a", " ", "a"), ("# a ", "#", "a"), ("http://", ".", ""), ("```\n```", " ", "a")],
        ("*a " * 30_000, " a*", ""),
        ("|a" * 30_000 + "\n" + "|-" * 30_000, "\n|a", ""),
    ]:
        milliseconds, depth = page.evaluate(measure, shape)
        assert milliseconds < 5000 and depth < 50, shape[1]
