"""What is masked and what is not. Made-up tokens are put together from pieces."""

import pytest

from ddpguard._model.secrets import mask, mask_comparably, mask_difference, mask_source

SECRET = "Canary" + "0Ab1Cd2Ef3Gh4Ij5Kl6Mn7Op8Qr9St"
PEM = "-----{} RSA PRIVATE" + " KEY-----"
PREFIXES = ["hf_", "sk-", "sk-proj-", "sk-ant-", "ghp_", "github_pat_", "glpat-", "xoxb-", "AIza"]
ANYWHERE = [
    *(f"refused ({prefix}§)" for prefix in [*PREFIXES, "wandb_v1_", "eyJ", "eyJhbGciOiJIUzI1.a."]),
    "'first\\nhf_§'",
    f"{PEM.format('BEGIN')}\n§\n{PEM.format('END')}",
    "'https://me:§@hub.example/x'",
    "'https://me:p@§@hub.example/x'",
    "'https://§@hub.example/x'",
    "'s3://id:a/§@bucket/x'",
    "'https://hub.example/x?X-Amz-Date=1&X-Amz-Signature=§'",
    "'Max retries exceeded with url: /x?sig=§'",
    "'tcp://node:1?rank=0&sig=§'",
    "'https://hooks.slack.com/services/T0/B0/§'",
    "'Bearer §'",
    "'Basic §=='",
    "'Authorization: Token §'",
    "{'Authorization': 'Token §'}",
    "{'Cookie': 'a=1; b=§'}",
    'login(token="§")',
    'login("§")',
    'wandb.login(key="§")',
    "'wandb login §'",
    'token: str = "§"',
    'token = args.token or "§"',
    'token = os.getenv("HF_TOKEN") or "§"',
    'if args.password == "a \\" §":',
    'if token not in ("§", "§"):',
    'os.environ["HF_TOKEN"] = "§"',
    'os.environ.setdefault("MY_SERVICE_TOKEN", "§")',
    'p.add_argument("--api-key", type=str, default="§")',
    'run(["tool", "--password", "§"])',
    'os.system("tool --password § --fast")',
    'os.system("PGPASSWORD=§ psql")',
    'get(url, auth=("me", "§"))',
    "Client(secretAccessKey=b'§')",
    'api_key_2 = SecretStr("""§""")',
    '"{\\"client_secret\\": \\"§\\"}"',
    "work()  # api_key: §",
    'get(url, auth=(user, "§"))',
    'user, password = "me", "§"',
    'headers = {"Authorization": "Bearer " + "§"}',
    'cfg.get("token", "§")',
    'p.add_argument("--api-key", required=False, default="§")',
    "Command ['curl', '-u', 'me:§'] failed",
    "Command ['wandb', 'login', '§'] failed",
    "'Incorrect API key provided: §'",
    "'redis://:ab/§@cache'",
    'Config(GEMINI_KEY="§")',
    'Config(HF_TOKEN_READ="§")',
]
ORDINARY = [
    'tokenizer = AutoTokenizer.from_pretrained("gpt2", use_auth_token=True)',
    'load(tokenizer="gpt2", max_tokens=512, eos_token_id=2, num_tokens=7)',
    'add(pad_token="<pad>", eos_token="end", image_token="img", token="[CLS]")',
    "sorted(rows, key=lambda row: row[0])",
    'pick(key="label", sort_key="loss", cache_key="0123456789abcdef0123456789abcdef")',
    "token = tokens[i]",
    'load(api_key_file="keys.txt", token=token, revision="Release2024")',
    "commits(name, token=token)[0].id",
    'add(middle_token="\u2581<MID>", infer_token=12_050)',
    're.match(r"(model.)?action_modality_embed", name)',
    "if token == eos:",
    "for token in tokens:",
    "login(token=token, api_key=args.api_key, password=getpass())",
    'token = os.environ["HF_TOKEN"]',
    'get(headers={"Authorization": f"Bearer {token}"})',
    'columns = ["token", "label", "password", "email"]',
    'p.add_argument("--token", "-t", help="for the hub")',
    "self.log('token', sync_dist=True)",
    "hf_hub_download(hf_model_name_or_path_of_teacher)",
    "KeyError: 'label'",
    "KeyError: 'token'",
    "token=50256, forward_pass=3, PWD=/data",
    "Invalid token: it has expired",
    "Bearer token is missing; Basic authentication failed in Basic BatchNorm2d",
    'Missing key(s) in state_dict: "cls_token", "encoder.key.weight"',
    "size mismatch for cls_token: copying a param with shape torch.Size([1, 1, 768])",
    "store->get('0') got error: wait timeout after 1000ms, keys: /default_pg/0//cuda//0",
    "Timed out in store based barrier on rank: 0, for key: store_based_barrier_key:1",
    "Connection closed by peer [127.0.0.1]:4321. Is it running? Try again",
    "see https://pytorch.org/docs/stable/notes/cuda.html#environment-variables",
    "hf://datasets/org/name@main and http://localhost:8000/a@b and http://localhost:8000",
    "tcp://sk-finetune-llama3-worker-0.svc:23456?rank=0&world_size=2",
    "commit 0123456789abcdef0123456789abcdef01234567",
]


@pytest.mark.parametrize("masking", [mask, mask_source])
@pytest.mark.parametrize("template", ANYWHERE)
def test_a_secret_is_masked_once_and_for_all(masking, template):
    masked = masking(template.replace("§", SECRET))
    assert "Canary" not in masked and SECRET[-4:] not in masked
    assert "***" in masked and masking(masked) == masked


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ('f(token="x", n=1)', 'f(token="***", n=1)'),
        ("api_key: x", "api_key: ***"),
        ("token: x", "token: ***"),
        ("tool --password x --fast", "tool --password *** --fast"),
        ("Config(password=hunter, n=1)", "Config(password=***, n=1)"),
        ("id AKI" + "A" + "ABCDEFGH01234567.", "id ***."),
        ("401 for https://me:pw@hub/x?a=b, sorry", "401 for https://***@hub/x?***, sorry"),
        ('f(password="cut sho', 'f(password="***'),
        ("https://me:cutsho", "https://***"),
    ],
)
def test_only_the_secret_goes(text, masked):
    assert mask(text) == masked


@pytest.mark.parametrize("masking", [mask, mask_source, mask_comparably])
@pytest.mark.parametrize("text", ORDINARY)
def test_ordinary_text_is_untouched(masking, text):
    assert masking(text) == text


@pytest.mark.parametrize(
    "line",
    [
        "if not token: dist.barrier()",
        "login(token=mine, password=pw)",
        'send({"api_key": mine})',
        'print("token=" + token + "!")',
        "def main(token: Token, secret: str):",
    ],
)
def test_in_source_a_variable_is_no_secret(line):
    assert mask_source(line) == line


@pytest.mark.parametrize(
    ("line", "masked"),
    [
        (
            "`password` differs between ranks at step 3: 'a' on rank 1, 1234 on ranks 0, 2-3",
            "`password` differs between ranks at step 3: *** on rank 1, *** on ranks 0, 2-3",
        ),
        (
            "`c` differs between ranks: c['hf_token'] is missing on ranks 0, 2, 'b' on ranks 1, 3",
            "`c` differs between ranks: c['hf_token'] is missing on ranks 0, 2, *** on ranks 1, 3",
        ),
        (
            "c.secret is 12 on ranks 0, 2, 34 on ranks 1, 3 and 2 more",
            "c.secret is *** on ranks 0, 2, *** on ranks 1, 3 and 2 more",
        ),
        (
            "c['a']['api_k... #1f is 'a' on rank 0, 2 on rank 1",
            "c['a']['api_k... #1f is *** on rank 0, 2 on rank 1",
        ),
        (
            "c.url is 'https://me:cut... #1f on rank 0, 'plain... #2e on rank 1",
            "c.url is 'https://***... on rank 0, 'plain... #2e on rank 1",
        ),
        ("c.pad_token is 'a' on rank 0, 'b' on rank 1", None),
        ("`token` differs between ranks: 11 on rank 0, 12 on rank 1", None),
        ("`secret` differed between ranks in an earlier call, and is equal", None),
    ],
)
def test_a_difference_keeps_its_sides(line, masked):
    assert mask_difference(line) == mask_difference(masked or line) == (masked or line)


def test_a_tag_depends_on_the_secret_alone_and_is_short():
    one, moved, other = map(mask_comparably, ["a://x@h", "a://x@g", "a://y@h"])
    assert one[-6:] == moved[-6:] != other[-6:] and one[:-4] == "a://***@h #"


@pytest.mark.parametrize(
    "piece",
    [
        *[
            "token",
            "token=",
            "key=",
            "key='",
            "token=a(",
            "a://b:",
            "://",
            "?a",
            "?a=",
            "?rank=1",
            "eyJ",
            "sk-",
            "\\",
            "'",
            "token='<a>'",
        ],
        *["Bearer ", "Basic Aaa", "Aaa", "auth=('',", "auth=['','", " on ranks 1, 1", "1, ", " "],
        PEM.format("BEGIN"),
    ],
)
@pytest.mark.parametrize("start", ["password ?a=Basic ", "x.token is 1 on ranks 1"])
def test_long_repetitive_text_keeps_its_end_masked(start, piece):
    """A pattern that took quadratic time would need many minutes here."""
    text = start + piece * (100_000 // len(piece)) + f"\n hf_{SECRET}"
    assert not any(SECRET in masking(text) for masking in (mask, mask_source, mask_difference))
