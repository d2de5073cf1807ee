import random
import shlex

import pytest

from rankwatch.base.redaction import MAX_COMMAND_CHARACTERS, safe_command, secrets_of

SECRET = "s3cr3tValue9"


@pytest.mark.parametrize(
    "arguments",
    [
        "--token {}",
        "--hf-token={}",
        "--wandb_api_key {}",
        "--apiKey {}",
        "--api-key-prod {}",
        "HF_TOKEN_WRITE={}",
        "--token2 {}",
        "--password '{} and more'",
        "'--password=two {}'",
        "-password -{}",
        "--aws-secret-access-key {}",
        "--aws_access_key_id {}",
        "+logger.wandb.key={}",
        "WANDB.KEY {}",
        "HF_TOKEN={}",
        "--rdzv-conf timeout=60,token={}",
        "--db postgres://me:{}@db/runs",
        "--data https://store/shards?se=2030&sig={}",
        "--notify https://hooks.slack.com/services/T0/B0/{}",
        "--notify https://discord.com/api/webhooks/1/{}",
        """--config '{{"lr": 1, "api_key": "{}"}}'""",
        "--header 'Authorization: Bearer {}'",
        "-c 'python train.py --auth-token {} --lr 1'",
        "hf_{}abcdefgh",
        "--use sk-{}abcdefgh",
    ],
)
def test_a_secret_is_hidden_by_its_name_or_its_form(arguments):
    shown = safe_command(["train.py", *shlex.split(arguments.format(SECRET)), "--steps", "7"])
    assert SECRET not in shown and "<secret>" in shown
    assert shown.startswith("train.py ") and shown.endswith(" --steps 7")


def test_the_value_of_a_secret_variable_is_hidden_wherever_it_is():
    known = secrets_of({"MY_SERVICE_TOKEN": SECRET, "PWD": "/home/ada", "USE_AUTH": "true", "MODEL": "llama-7b"})
    words = ["/home/ada/train.py", f"--login=ada/{SECRET}", "--fast", "true", "llama-7b"]
    assert safe_command(words, known) == "/home/ada/train.py --login=ada/<secret> --fast true llama-7b"


def test_ordinary_arguments_stay_as_they_were_typed():
    line = (
        "train.py --max-tokens 512 --tokenizer gpt2 --key-dim 64 --pad_token_id 0 --use-auth-token --lr=3e-4 "
        "--keyword 'a b' --json-keys text --passes 3 --data s3://bucket/task-shards-of-the-pile-0001 --author ada "
        "--api-key-file keys/ada"
    )
    assert safe_command(shlex.split(line)) == line


def test_whatever_is_around_it():
    draw, pieces = random.Random(0), [*"=:'\" \n@,{\\é\udc80", "--", "://", "token", "key", "a", ""]
    for _ in range(500):
        before, after = (["".join(draw.choices(pieces, k=6)) for _ in range(2)] for _ in range(2))
        assert SECRET not in safe_command([*before, "--api-key", SECRET, *after]), before


def test_a_huge_command_is_cut():
    assert len(safe_command(["x" * 10**6, *["--shard=a=b=c"] * 10**5])) < 2 * MAX_COMMAND_CHARACTERS
