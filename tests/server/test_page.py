"""The chat page, in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright


@pytest.fixture
def page():
    if not (program := shutil.which("chromium")):
        pytest.skip("needs Chromium, as `chromium`")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program) as browser,
    ):
        yield browser.new_page()


def ask(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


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
    expect(page.locator(".assistant p").last).to_contain_text("x lime", timeout=20_000)
    page.get_by_role("button", name="Stop").click()
    served.wait_until(lambda usage: usage["running"] == 0)
    expect(page.get_by_role("button", name="Send")).to_be_visible()
