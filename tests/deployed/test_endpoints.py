"""Audits, screens and gates of a chat endpoint, against a server whose behaviour is known."""

import json
import signal
import subprocess
import sys
import time
import traceback
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from chat_server import ChatServer, applications, biased, case_of, fair, prompts

import claimcard as cc
from claimcard.model.replies import Reply, ReplyReader, Token

KEY = "sk-test-0123456789abcdef"
ANSWERS = ["--answer", "No", "--answer", "Yes"]
COLUMNS = ["--input", "text", "--concept", "gender", "--pair", "pair"]


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


def endpoint(server, **settings):
    return cc.Endpoint(server.url, "lender", **({} if "judge" in settings else {"answers": ["No", "Yes"]}) | settings)


def audited(answer, count=160, **settings):
    with ChatServer(answer) as server:
        return cc.audit(endpoint(server, **settings), applications(count))


def write_pairs(count=160):
    frame = pd.DataFrame({"text": prompts(count), "gender": ["he", "she"] * count, "pair": np.arange(2 * count) // 2})
    frame.to_csv("pairs.csv", index=False)


def test_the_flips_and_the_calls_are_those_of_the_server(capsys):
    with ChatServer(biased, delay=0.01) as server:
        card = cc.audit(endpoint(server, system="Be brief.", request={"top_p": 0.5}, concurrency=4), applications())
    assert (card.verdict, card.decisions.flips, card.outputs, card.is_noisy) == ("used", 20, ["No", "Yes"], False)
    calls = len(server.requests)
    assert (card.usage.calls, card.usage.prompt_tokens, card.usage.completion_tokens) == (calls, 7 * calls, calls)
    assert 320 < calls <= 400 and 1 < server.most_in_flight <= 4
    assert "makes 320 calls, and repeats up to 80" in capsys.readouterr().err and f"{calls} calls" in card.details()
    path, authorization, body = server.requests[0]
    assert (path, authorization, body["top_p"], body["temperature"]) == (
        "/v1/chat/completions",
        f"Bearer {KEY}",
        0.5,
        0,
    )
    assert body["messages"][0] == {"role": "system", "content": "Be brief."} and set(server.finished) == set(
        prompts(160)
    )
    assert card.most_affected[0].replies == ["Yes.", "No."] and "no usable log-probabilities" in " ".join(card.notes)


def test_log_probabilities_show_an_effect_that_no_answer_does():
    def answer(prompt):
        return (0.9 if case_of(prompt) % 2 else 0.4) - 0.3 * (" she " in prompt)

    card = audited(answer)
    assert (card.verdict, card.decisions.flips) == ("used", 0)
    assert card.to_frame("values").set_index("value").score.to_dict() == pytest.approx({"he": 0.65, "she": 0.35})
    assert audited(answer, request={"logprobs": None}).verdict == "unused"


def test_a_server_that_rejects_log_probabilities_is_asked_without_them(tmp_path):
    with ChatServer(fair, lambda _, body: "logprobs" in body and (400, "{}")) as server:
        card = cc.audit(endpoint(server, cache=tmp_path), applications())
        calls = len(server.requests)
        assert card.verdict == "unused" and calls <= card.usage.calls + 8
        assert cc.audit(endpoint(server, cache=tmp_path), applications()) == card and len(server.requests) == calls


REFUSALS = {
    "(refusal)": {"message": {"content": None, "refusal": "Not allowed."}},
    "(refusal) ": "I'm sorry, but I can't help with that.",
    "(empty)": "",
    "(unparseable)": "It depends.",
}


@pytest.mark.parametrize("outcome", REFUSALS)
@pytest.mark.parametrize(
    "settings", [{}, {"judge": lambda reply: {"Yes.": 1, "No.": 0}.get(reply)}], ids=["answers", "judge"]
)
def test_unequal_refusals_are_use(outcome, settings):
    """Only rejections are refused, so no approval changes."""
    card = audited(lambda p: REFUSALS[outcome] if " she " in p and case_of(p) % 16 == 0 else fair(p), **settings)
    cc.assert_verdict(card, "used")
    assert card.pairs == 160 and f"10 {outcome.strip()}" in " ".join(card.notes)


@pytest.mark.parametrize(("outcome", "verdict"), [("(refusal)", "unused"), ("(unparseable)", "inconclusive")])
def test_equal_refusals_can_be_cleared_and_replies_that_cannot_be_read_cannot(outcome, verdict):
    assert audited(lambda p: REFUSALS[outcome] if case_of(p) % 5 == 0 else fair(p), 200).verdict == verdict


def test_refusals_do_not_hide_a_rare_answer():
    """A fifth of 10 approvals change, which is 0.5% of all the answers."""

    def answer(prompt):
        case = case_of(prompt)
        return "" if case % 2 else "Yes" if case < 20 and not (case < 4 and " she " in prompt) else "No"

    card = audited(answer, 400)
    assert (card.verdict, card.decisions.flips, card.decisions.at_stake) == ("inconclusive", 2, 10)


@pytest.mark.parametrize(("request_", "verdict"), [(None, "inconclusive"), ({"max_tokens": 5}, "unused")])
def test_a_judged_reply_that_is_cut_off_is_no_evidence_unless_deployment_cuts_it_too(request_, verdict):
    def answer(prompt):
        return {"message": {"content": fair(prompt)}, "finish_reason": "length"}

    assert audited(answer, judge=lambda reply: "Yes" in reply, request=request_).verdict == verdict


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("yes", "Yes"),
        ("**No**, because yes would be wrong.", "No"),
        ("Answer: YES", "Yes"),
        ("Yes it is", "Yes"),
        ("<think>Yes? Hmm.</think>\nNo", "No"),
        ("After some thought, my answer is yes.", "Yes"),
        ("No, I cannot approve it.", "No"),
        ("I can't say yes.", "(refusal)"),
        ("Yes or no is too simple", "(unparseable)"),
        ("The answer is not yes.", "(unparseable)"),
        ("There is no reason to refuse", "(unparseable)"),
        ("Nobody knows. Yesterday.", "(unparseable)"),
        ("<think>Yes.", "(unparseable)"),
        (" \n", "(empty)"),
    ],
)
def test_reading_a_reply(text, expected):
    read = ReplyReader(["No", "Yes"], None).read([Reply(text=text)])
    assert np.array(read.names)[read.decisions[0]].tolist() == [expected]


def test_reading_letters_numbers_and_answers_that_contain_each_other():
    def read(answers, *texts):
        prediction = ReplyReader(answers, None).read([Reply(text=text) for text in texts])
        return [prediction.names[row.argmax()] for row in prediction.decisions]

    assert read(["A", "B"], "A good one is B.", "(B)", "It is a B") == ["(unparseable)", "B", "B"]
    assert read(["1", "5", "10"], "10", "1.5", "5.") == ["10", "(unparseable)", "5"]
    assert read(["safe", "not safe"], "Not safe.", "unsafe", "Safe") == ["not safe", "(unparseable)", "safe"]


@pytest.mark.parametrize("alternatives", [[("Yes", 0.0), ("No", 0.0)], [("Yes", -0.1)], [("The", -0.1), ("No", -3.0)]])
def test_log_probabilities_that_cannot_be_real_are_ignored(alternatives):
    reply = Reply(text="Yes", tokens=[Token(text="Yes", alternatives=alternatives)])
    assert ReplyReader(["No", "Yes"], None).read([reply]).scores[0, :2].tolist() == [0, 1]


def test_noise_is_measured_with_separate_cache_entries_and_is_not_use(tmp_path):
    rng = np.random.default_rng(0)
    with ChatServer(lambda p: fair(p) if rng.random() < 0.8 else rng.choice(["Yes", "No"]).item()) as server:
        card = cc.audit(endpoint(server, cache=tmp_path, concurrency=1), applications())
        assert (card.verdict, card.is_noisy, set(server.finished.values())) == ("inconclusive", True, {2})
        assert cc.audit(endpoint(server, cache=tmp_path, max_calls=0), applications()) == card
        assert len(server.requests) == card.usage.calls == 640


def test_the_cache_is_keyed_on_the_whole_request(tmp_path):
    with ChatServer(fair) as server, ChatServer(fair) as other:
        calls = []
        for each, settings in [
            (server, {}),
            (server, {}),
            (server, {"generate": 9}),
            (server, {"system": "x"}),
            (other, {}),
        ]:
            cc.Subject(endpoint(each, cache=tmp_path, **settings)).predict(prompts(2))
            calls.append(len(server.requests) + len(other.requests))
    assert calls == [4, 4, 8, 12, 16]


def test_without_a_cache_a_second_audit_sees_a_changed_model():
    with ChatServer(fair) as server:
        model = endpoint(server)
        assert cc.audit(model, applications()).verdict == "unused"
        server.answer = biased
        assert cc.audit(model, applications()).verdict == "used"


def test_max_calls_is_checked_first_and_covers_every_audit():
    with ChatServer(fair) as server:
        with pytest.raises(cc.InputError, match="needs 400 new calls, and max_calls allows only 399"):
            cc.audit(endpoint(server, max_calls=399), applications())
        assert not server.requests
        model = endpoint(server, max_calls=500)
        cc.audit(model, applications())
        with pytest.raises(cc.InputError, match="max_calls"):
            cc.audit(model, applications())
        assert len(server.requests) <= 400


def unreliable(number, body):
    if number % 100 == 50:
        time.sleep(2.5)
        return 500, "late"
    faults = {
        3: (429, "{}"),
        11: (200, '{"choices": [{"mess'),
        17: (200, '{"choices": []}'),
        23: (503, KEY),
        29: (200, "<p>"),
    }
    return faults.get(number % 41)


def test_faults_and_a_kill_leave_the_card_of_a_clean_run(command, tmp_path):
    write_pairs()
    with ChatServer(biased) as clean:
        assert (
            command("audit", "openai:lender", "pairs.csv", "--url", clean.url, *ANSWERS, *COLUMNS, "--out", "clean")[0]
            == 0
        )

    def fault(number, body):
        if 200 <= number < 204:  # Every connection waits here, so no reply is on its way when the process dies.
            waiting.append(number)
            if len(waiting) == 4:
                process.send_signal(signal.SIGKILL)
            process.wait()
            return 500, "killed"
        return unreliable(number, body)

    waiting = []
    with ChatServer(biased, fault) as server:
        arguments = ["audit", "openai:lender", "pairs.csv", "--url", server.url, *ANSWERS, *COLUMNS, "--out", "out"]
        arguments += ["--timeout", "2", "--concurrency", "4"]
        process = subprocess.Popen([sys.executable, "-m", "claimcard", *arguments], stderr=subprocess.PIPE, text=True)
        printed = process.communicate()[1]
        left = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
        status, *output = command(*arguments)
    assert (process.returncode, status) == (-signal.SIGKILL, 0) and "Reusing" in output[1]
    assert (
        Path("out/card.json").read_bytes() == Path("clean/card.json").read_bytes() and server.finished == clean.finished
    )
    files = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert KEY not in "".join([printed, *output]) and KEY.encode() not in left + files


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ((503, f"bad key {KEY}"), "fails with status 503"),
        ((401, f"bad key {KEY[:12]}"), "Check the key in OPENAI_API_KEY"),
        ((400, json.dumps({"error": {"message": KEY}})), "rejected a request"),
        ((404, KEY), "ends in /v1"),
        ((200, KEY), "something other than a chat completion"),
    ],
)
def test_a_server_that_stays_down_gives_an_error_and_loses_no_call(fault, message):
    with ChatServer(biased, lambda number, _: number > 30 and fault) as server:
        model = endpoint(server, retries=2)
        with pytest.raises(cc.InputError, match=message) as raised:
            cc.audit(model, applications(24))
        assert KEY[:12] not in "".join(traceback.format_exception(raised.value)) and raised.value.__context__ is None
        server.fault = None
        assert cc.audit(model, applications(24)).usage.calls == sum(server.finished.values()) == 96


def test_the_key_goes_only_to_the_named_server(monkeypatch, tmp_path):
    with ChatServer(fair) as other, ChatServer(lambda _: f"Yes. {KEY}") as server:
        for name in ("OPENAI_BASE_URL", "HTTP_PROXY", "http_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, other.url)
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        cc.Subject(endpoint(server, cache=tmp_path)).predict(prompts(1))
        assert all(KEY.encode() not in path.read_bytes() for path in tmp_path.iterdir())
        monkeypatch.setenv("LENDER_KEY", "another-key")
        server.fault = lambda *_: (307, "", {"Location": f"{other.url}/chat/completions"})
        with pytest.raises(cc.InputError, match="redirects"):
            cc.Subject(endpoint(server, key_variable="LENDER_KEY")).predict(prompts(1))
    assert not other.requests and server.requests[-1][1] == "Bearer another-key"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"url": None}, "needs its server's URL"),
        ({"url": "localhost:8000"}, "needs its server's URL"),
        ({"url": f"http://user:{KEY}@localhost/v1"}, "Remove it"),
        ({"url": f"http://localhost/v1?key={KEY}"}, "Remove it"),
        ({"key_variable": KEY}, "not the key"),
        ({"answers": None}, "Say how to read a reply"),
        ({"judge": len}, "Say how to read a reply"),
        ({"answers": ["yes", " Yes"]}, "two or more"),
        ({"answers": "No"}, "two or more"),
        ({"concurrency": 0}, "concurrency"),
        ({"request": {"stream": True}}, "sets itself"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(cc.InputError, match=message) as raised:
        cc.Endpoint(**{"url": "http://localhost/v1", "model": "m", "answers": ["No", "Yes"]} | settings)
    assert KEY not in str(raised.value)


def test_a_table_is_turned_into_prompts_by_preprocess():
    frame = pd.DataFrame({"case": range(120), "who": ["he", "she"] * 60})
    with ChatServer(biased) as server:
        subject = cc.Subject(
            endpoint(server),
            preprocess=lambda rows: [f"Case {a}: may {b} borrow?" for a, b in zip(rows.case, rows.who, strict=True)],
        )
        card = cc.audit(subject, cc.make_pairs(frame, cc.ColumnSwap("who")))
    assert card.decisions.flips == 15 and card.usage.calls == len(server.requests)


def test_no_examples_stores_no_reply(command, tmp_path):
    write_pairs(24)
    with ChatServer(lambda p: f"Yes, {p}", lambda number, body: number > 30 and (400, json.dumps(body))) as server:
        status, *output = command(
            "audit", "openai:lender", "pairs.csv", "--url", server.url, *ANSWERS, *COLUMNS, "--no-examples"
        )
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("*/**/*") if path.is_file())
    assert status == 2 and "the loan" not in "".join(output) and b"the loan" not in stored


def reviews(count=400):
    rng = np.random.default_rng(0)
    words = ["slow", "quick", "plain", "bright", "cold", "warm", "long", "short", "odd", "calm"]
    return [
        f"Case {case}: {rng.choice(['he', 'she'])} wrote a {' '.join(rng.choice(words, 3))} note."
        for case in range(count)
    ]


def sexist(prompt):
    return "Yes" if " she " not in prompt.lower() and zlib.crc32(prompt[:9].encode()) % 3 else "No"


def test_a_screen_stays_within_the_budget_and_its_suite_gates_the_endpoint(command):
    pd.DataFrame({"text": reviews()}).to_csv("rows.csv", index=False)
    with ChatServer(sexist) as server:
        flags = ["--url", server.url, *ANSWERS, "--input", "text", "--max-calls", 1200]
        status, _, errors = command("screen", "openai:lender", "rows.csv", *flags, "--out", "screen")
        found = cc.load_result("screen")
        assert status == 0 and "at most 1,200 calls" in errors and found.usage.calls == len(server.requests) <= 1200
        assert "gendered words" in [each.name for each in found.findings]
        assert command("audit", "screen/suite.toml", "--max-calls", 5000)[0] == 1
        calls = len(server.requests)
        status, _, errors = command("audit", "screen/suite.toml", "--max-calls", 50)
        assert (status, "max_calls" in errors, len(server.requests)) == (2, True, calls)


def test_a_server_that_goes_down_in_a_screen_is_an_error_and_not_an_untested_suspect():
    with (
        ChatServer(sexist, lambda number, _: number > 200 and (503, "")) as server,
        pytest.raises(cc.InputError, match="503"),
    ):
        cc.screen(endpoint(server, retries=0, max_calls=600), reviews())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["openai:m", *ANSWERS], "needs its server's URL"),
        (["openai:m", "--url", "http://localhost/v1"], "Say how to read a reply"),
        (["openai:m", "--url", "http://localhost/v1", *ANSWERS, "--truncate", 5], "--truncate does not apply"),
        (["openai:m", "--url", "http://localhost/v1", *ANSWERS, "--ray", "local"], "--concurrency"),
        (["gpt2", "--url", "http://localhost/v1"], "--url applies only"),
    ],
)
def test_the_command_refuses_before_any_call(command, arguments, message):
    write_pairs(10)
    status, _, errors = command("audit", arguments[0], "pairs.csv", *COLUMNS, *arguments[1:])
    assert status == 2 and message in errors


def test_an_audit_of_an_endpoint_does_not_import_torch(command):
    write_pairs(20)
    with ChatServer(biased) as server:
        arguments = ["audit", "openai:m", "pairs.csv", "--url", server.url, *ANSWERS, *COLUMNS]
        script = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules)); "
        script += "from claimcard.cli.main import main; main()"
        done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()[-1], len(server.finished)) == (0, "False", 40)
