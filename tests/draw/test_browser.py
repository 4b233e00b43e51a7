"""The page, in a dark notebook, in a real browser."""

import os
import shutil

import jax
import jax.numpy as jnp
import pytest

import jaxgraph as jg
from jaxgraph import partition

HOSTILE = "</script><img src=x onerror=alert(1)>&amp;\"'\\é"
FLAGS = "headless disable-gpu disable-quic no-first-run disable-sync window-size=1200,900"
OFFLINE = "disable-background-networking disable-component-update"
OVERLAPS = """
const cards = [...document.querySelectorAll('.card')].map(card => card.getBoundingClientRect());
return cards.filter((a, i) => cards.slice(i + 1).some(
  b => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom)).length
"""


@pytest.fixture(scope="module")
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("chromium and chromedriver are not on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    as_root = ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    for flag in [*FLAGS.split(), *OFFLINE.split(), *as_root]:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


def model(x):
    with jax.named_scope("left"), jg.annotate(__tag__=HOSTILE):
        left = jnp.sort(jnp.sin(x) * jnp.cos(x))
    with jax.named_scope("right"):
        right, _ = jax.lax.scan(lambda h, _: (jnp.exp(h) + h, None), -x, length=2)
    return left * right * x


def test_groups_open_and_close_and_names_stay_text(browser, tmp_path):
    backend = partition.Backend("mine", partition.by_op("exp", "add"))
    drawing = jg.draw(partition.split(backend)(jg.trace(model, jnp.ones(3))), depth=0)
    notebook = f'<meta charset="utf-8"><body style="color:#eee">{drawing._repr_html_()}'
    (tmp_path / "notebook.html").write_text(notebook, encoding="utf-8")
    browser.get((tmp_path / "notebook.html").as_uri())
    browser.switch_to.frame(0)

    def find(selector):
        return browser.find_elements("css selector", selector)

    def titles():
        assert browser.execute_script(OVERLAPS) == 0
        return [title.get_property("textContent") for title in find(".title")]

    assert find("html.dark")
    closed = titles()
    assert closed == ["args[0]", "+ left", "+ right", "mul", "mul", "output"]
    find("[aria-expanded=false]")[0].click()
    assert {"sin", "sort", "+ right"} < set(titles())
    find("[aria-expanded=true]")[0].click()
    assert titles() == closed

    find("#find")[0].send_keys("onerror\n")
    details = find("#details")[0].get_property("textContent")
    assert f'tag="{HOSTILE}"' in details and "test_browser.py:" in details
    assert "left out by backend 'mine'" in details and not find("img")

    for _ in range(3):
        find("#more")[0].click()
    assert "exp" in titles() and len(find(".slot")) == 4
    for _ in range(3):
        find("#less")[0].click()
    assert titles() == closed
    assert browser.get_log("browser") == []


def test_a_profile_its_picture_and_a_finding_show_names_as_text(browser, tmp_path):
    def loss(w):
        with jax.named_scope(HOSTILE):
            with jax.named_scope("inner"):
                h = jnp.tanh(w @ w)
            return jnp.sqrt(h - 2).sum()

    step, w = jax.value_and_grad(loss), jnp.ones((32, 32))
    profile = jg.profile(step, w)
    shown = (profile, jg.find_nan(step, w), jg.draw(profile, depth=0))
    notebook = '<meta charset="utf-8">' + "".join(x._repr_html_() for x in shown)
    (tmp_path / "notebook.html").write_text(notebook, encoding="utf-8")
    browser.get((tmp_path / "notebook.html").as_uri())

    def find(selector):
        return browser.find_elements("css selector", selector)

    (group,) = [x for x in find("details") if HOSTILE in x.text]
    assert "inner" in group.text
    group.find_element("css selector", "summary").click()
    assert "inner" not in group.text
    assert f"module:    {HOSTILE}" in find("pre")[0].text and not find("img")

    browser.switch_to.frame(0)
    find("#find")[0].send_keys("tanh\n")
    details = find("#details")[0].get_property("textContent")
    assert f"forward/{HOSTILE}/inner" in details and "%" in details and not find("img")
    assert find(".heat")[-1].value_of_css_property("fill") == "rgb(232, 89, 12)"
    assert browser.execute_script(OVERLAPS) == 0 and browser.get_log("browser") == []
