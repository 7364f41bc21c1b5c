import json
import re
from collections import Counter

import pytest

from nextstate.data.pools import task_hash
from nextstate.data.redaction import EMAIL, KEY_VARIABLE, SECRET, redact, redaction_key
from nextstate.data.redaction import numbered_placeholders as numbered
from nextstate.data.trajectory import Trajectory
from nextstate.errors import UserError

# Built from parts, so that scanners do not take this file for a leak.
RANDOM = "aB3dE5gH7jK9mN1pQ2rS4tU6vW8xY0zC1dF2"
PEM = "-----BEGIN RSA PRIVATE" + " KEY-----\n%s\n-----END RSA PRIVATE KEY-----"


@pytest.mark.parametrize(
    ("template", "secret"),
    [
        *(
            ("key\n%s.", prefix + RANDOM)
            for prefix in ("sk-", "sk-ant-api03-", "ghp_", "hf_", "xoxb-", "sk_live_", "xai-")
        ),
        ("id %s", "AKIA" + "ABCDEFGH23456789"),
        ("\x1b[01;31m%s\x1b[m", "AIza" + RANDOM[:35]),
        ("cookie %s;", f"eyJ{RANDOM}.{RANDOM}.{RANDOM}"),
        ('curl -H "Authorization: Bearer %s" x', RANDOM),
        ("postgres://app:%s@db.corp.io/x", "s3cr3t!pw"),
        ("export AWS_SECRET_ACCESS_KEY=%s\nls", RANDOM + "/+9"),
        ('{"api_key": "%s"}', RANDOM),
        ("DB_PASSWORD=%s", "correcthorse"),
        ("FB_PAGE_TOKEN=%s", RANDOM),
        ("client_secret: %s", "my-secret-2024"),
        ("secret: %s", RANDOM),
        ('secret = "%s"', "my-app-key-2024"),
        ('{"secret": "%s"}', "correct-horse-battery-staple"),
        ("key %s", "sk-lf-" + "1b2c3d4e-5f6a-4b8c-9d0e-1f2a3b4c5d6e"),
        ("login --password %s", "hunter2"),
        (PEM, f"{RANDOM}\n{RANDOM}\nab=="),
    ],
)
def test_a_secret_is_replaced_in_text_and_in_json_alike(template, secret):
    counts, expected = Counter(), template % "REDACTED_SECRET_1"
    text, action = redact([template % secret, json.dumps(template % secret)], counts)
    assert (numbered(text), json.loads(action), counts) == (expected, text, {SECRET: 1})


def test_a_private_key_that_was_cut_short():
    assert RANDOM not in redact([(PEM % f"{RANDOM}\n{RANDOM}").partition("-----END")[0]], Counter())[0]


def test_a_secret_is_followed_to_where_nothing_names_it():
    texts = ["cat .token", RANDOM, f"TOKEN={RANDOM}"]
    assert numbered("|".join(redact(texts, Counter()))) == "cat .token|REDACTED_SECRET_1|TOKEN=REDACTED_SECRET_1"


def test_a_value_has_one_placeholder_in_every_episode_and_shares_it_with_no_other():
    counts, addresses = (
        Counter(),
        ["ann@corp.io", "Ann@corp.io", "josé.b+x@mail.corp.de", "bo@163.com", "cy@acme.local"],
    )
    alone = [redact([address], Counter())[0] for address in addresses]
    assert len(set(alone)) == 5 and all(re.fullmatch(r"user-\w{12}@redacted\.example", one) for one in alone)
    texts = redact(
        [json.dumps(dict.fromkeys(addresses[::-1]), ensure_ascii=False), json.dumps("to:\nann@corp.io")], counts
    )
    assert [*json.loads(texts[0]), json.loads(texts[1])] == [*alone[::-1], f"to:\n{alone[0]}"]
    assert counts == {EMAIL: 5} and redact(texts, counts) == texts


@pytest.fixture
def home(tmp_path, monkeypatch):
    def move_to(name):
        monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / name))
        redaction_key.cache_clear()
        return tmp_path / name / "nextstate/redaction.key"

    monkeypatch.delenv(KEY_VARIABLE)
    yield move_to
    redaction_key.cache_clear()


def test_placeholders_depend_on_a_private_key_and_pools_do_not(home, tmp_path):
    tasks = []
    for name in ("ann", "bo", "ann"):
        key = home(name)
        tasks += redact([f"Mail ann@corp.io the token={RANDOM}"], Counter())
        assert key.stat().st_mode & 0o077 == 0
    assert tasks[0] == tasks[2] != tasks[1]
    first_release = "Mail user1@redacted.example the token=REDACTED_SECRET_1"
    assert (
        len({task_hash(Trajectory(id="a", domain="d", task=task, turns=[])) for task in [*tasks, first_release]}) == 1
    )
    (tmp_path / "file").touch()
    home("file")
    with pytest.raises(UserError, match=KEY_VARIABLE):
        redact(["ann@corp.io"], Counter())


def test_the_scanner_finds_a_shape_that_the_built_in_patterns_lack():
    key = "PMAK-" + "64f1c2a9e07b3d58a1c94e20" + "-" + "7d3b9f0c5a1e48b2d6f7093c4e8a5b1d2f"
    assert redact([f"use {key}"], Counter()) == [f"use {key}"]
    assert (
        numbered("|".join(redact([f"use {key}", "é", key], Counter(), scan=True)))
        == "use REDACTED_SECRET_1|é|REDACTED_SECRET_1"
    )


@pytest.mark.parametrize(
    "text",
    [
        json.dumps("x\n@pytest.mark.slow"),
        "git@github.com:org/repo.git root@box.local:~# icon@2x.png react@18.2.0 x@self.weight a@b.sum()",
        "token = get_token2(request); password = self.password1; api_key=$API_KEY_2; max_tokens=1000000",
        "password: required; Bearer authentication; pip install sk-learn-is-not-the-package-name",
        "widget@4.17.21.tgz widget@1.2.3.sh backup@daily.timer getty@tty1.target members@odata.id logo@3x.ai",
        "[root@node1.cluster ~]# ls\n[ann@db.corp.io log]$ ",
        json.dumps({"nextPageToken": RANDOM, "continuation_token": RANDOM, "existingSecret": "pg-auth-v2"}),
        "sk-1234-fix-login-redirect-loop secret: tls-cert-2024",
        "commit 9fceb02d0ae598e95dc970b74767f19372d61af8 http://localhost:8080/a@b",
    ],
)
def test_code_is_left_alone(text):
    assert redact([text], Counter()) == [text]
