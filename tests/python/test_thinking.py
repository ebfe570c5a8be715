"""Budgets for reasoning, on a model that reasons for forty tokens."""

import json

import pytest

from servers import HI, Server, content

SCRIPT = (*(f" step {i}" for i in range(40)), "</think>", "\n\nDone.")


@pytest.fixture
def thinker(scripted_server):
    return scripted_server(SCRIPT, "--reasoning-effort-low", 5, "--default-max-tokens", 30, template="xml")


def reasoning(reply):
    return reply["choices"][0]["message"].get("reasoning_content", "")


def steps(count):
    return "".join(SCRIPT[:count]).strip()


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"thinking": {"type": "enabled", "budget_tokens": 7}, "max_tokens": 200}, 7),
        ({"reasoning_effort": "low", "max_tokens": 200}, 5),
        ({"thinking": {"reply_budget": 4}, "max_tokens": 24}, 20),
        ({"max_tokens": 24}, 12),  # a cap below the reserve does not close the reasoning at once
    ],
)
def test_reasoning_is_cut_so_that_an_answer_can_follow(thinker, fields, kept):
    reply = thinker.chat(**fields)
    assert reasoning(reply) == steps(kept) and content(reply)
    assert reply["choices"][0]["finish_details"] == {"close_kind": "hard"}


def test_reasoning_that_has_ended_is_not_closed_again(thinker):
    reply = thinker.chat(thinking={"budget_tokens": 41, "reply_budget": 0}, max_tokens=100)
    assert (reasoning(reply), content(reply)) == (steps(40), "Done.")


def test_a_budget_may_exceed_the_default_length(thinker):
    assert content(thinker.chat(thinking={"budget_tokens": 100})) == "Done."


@pytest.mark.parametrize("off", [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}])
def test_with_thinking_off_all_is_visible(thinker, off):
    reply = thinker.chat(max_tokens=3, **off)
    assert content(reply) and not reasoning(reply)
    assert thinker.prompt_of(HI, **off).endswith("</think>\n\n")


def test_a_card_gives_the_defaults_that_flags_leave(on_cpu, scripted_model, tmp_path):
    card = {
        "name": "Carded",
        "sampling": {"temperature": 0.5, "top_k": 7},
        "reasoning_effort_tiers": {"low": 2},
        "thinking_terminator_hint": "Enough!</think>",
    }
    path = tmp_path / "card.json"
    path.write_text(json.dumps(card, indent=1).replace("\n", "\r\n"), encoding="utf-8-sig")
    model = scripted_model(*SCRIPT, template="xml")
    with Server(on_cpu, model, "--model-card", path, "--top-k", 9) as server:
        props = server.json("/props")
        assert (props["model"], props["sampling"]["temperature"], props["sampling"]["top_k"]) == ("Carded", 0.5, 9)
        assert reasoning(server.chat(reasoning_effort="low", max_tokens=60)) == steps(2) + "\n\nEnough!"
    path.write_text('{"sampling": {"top_p": "high"}}')
    assert "sampling/top_p" in on_cpu.refusal("serve", model, "--port", 0, "--model-card", path)
