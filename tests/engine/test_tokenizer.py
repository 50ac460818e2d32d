"""A tokenizer's files are read once, into one tokenizer for text and for grammars."""

import base64
import json
import shutil

import pytest
import tokenizers

from cluster.config.loader import load_config
from cluster.planning.model.checkpoint import find_checkpoint
from engine.config import TokenizerSource
from engine.errors import ConfigError
from engine.models.hub import find_tokenizer
from engine.models.tokenizer import read_tokenizer
from engine.sampling.grammar import Grammars
from router.frontend.tokenizer import Tokenizer
from tests.support.models import EOS, MARKERS, VOCAB, byte_tokenizer, edit_config, edit_json

TEXT = "Two  spaces,\n 12 digits and an é"
NEXT_ID = max(MARKERS.values()) + 1


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def list_tokens(folder, tokens):
    listed = {i: {"content": text, "special": False} for i, text in tokens.items()}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=listed)


def grammars_of(spec, vocab_size=VOCAB, eos_ids=(EOS,)):
    return Grammars(TokenizerSource(spec.definition, vocab_size, eos_ids))


@pytest.mark.parametrize("name", ["LlamaTokenizerFast", "Qwen2Tokenizer", "ItsOwnTokenizer"])
def test_the_rules_are_those_of_tokenizer_json_whichever_class_is_named(folder, name):
    edit_json(folder / "tokenizer_config.json", tokenizer_class=name)
    tokenizer, text = Tokenizer(read_tokenizer(folder), None), f"{TEXT} e\u0301"
    assert tokenizer.encode(text, True) == byte_tokenizer().encode(text)
    assert tokenizer.vocabulary(False).decode(tokenizer.encode(text, False)) == text


def test_text_and_grammars_have_the_added_tokens_of_either_file(folder):
    list_tokens(folder, {NEXT_ID: "<new>"})
    edit_json(folder / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer")
    spec, ids = read_tokenizer(folder, VOCAB), [MARKERS["<think>"], NEXT_ID]
    tokenizer = Tokenizer(spec, None)
    assert tokenizer.encode("<think><new>", False) == ids
    assert tokenizer.vocabulary(False).decode(ids) == "<think><new>"
    assert grammars_of(spec).tokenizer.decode_str(ids) == "<think><new>"
    assert spec.warnings == ()


def test_a_token_that_cannot_have_its_listed_id_is_named(folder):
    list_tokens(folder, {290: "<new>"})
    [warning] = read_tokenizer(folder).warnings
    assert "'<new>' the id 290" in warning
    assert f"has the id {NEXT_ID}" in warning


def test_an_added_token_without_an_embedding_is_plain_text(folder):
    edit_json(folder / "tokenizer_config.json", pad_token="<pad>")
    spec = read_tokenizer(folder, NEXT_ID)
    assert len(Tokenizer(spec, None).encode("<pad>", False)) == len("<pad>")
    assert grammars_of(spec, NEXT_ID).tokenizer.vocab_size == NEXT_ID


def test_special_tokens_that_no_file_names_come_from_the_class(folder):
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "RobertaTokenizer"}')
    spec = read_tokenizer(folder)
    assert (spec.special_tokens["bos_token"], spec.special_tokens.get("pad_token")) == ("<s>", None)
    assert spec.eos_token_id == EOS


def test_the_template_for_tools_is_kept_beside_the_default_one(folder):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ eos_token }}tools")
    template = Tokenizer(read_tokenizer(folder), None).chat_template
    chat = [{"role": "user", "content": "Hi"}]
    assert template.render(chat, {}) == "<s>[user]Hi\n[assistant]"
    assert template.render(chat, {"tools": [{"type": "function"}]}) == "</s>tools"


def test_the_tokenizers_eos_ends_answers_and_grammars_whatever_the_configs_name(folder):
    edit_config(folder, eos_token_id=0)
    edit_json(folder / "generation_config.json", eos_token_id=[0, VOCAB, -1])
    planned = find_checkpoint(load_config(str(folder), ()))
    assert planned.defaults.eos_token_ids == (0, EOS)
    grammars = grammars_of(planned.tokenizer, eos_ids=planned.defaults.eos_token_ids)
    [letter] = byte_tokenizer().encode("a", add_special_tokens=False)
    mask = int.from_bytes(grammars.matcher("start: /a+/").mask(1, letter), "little")
    assert [i for i in range(VOCAB) if mask >> i & 1] == [0, letter, EOS]


def test_a_vocabulary_and_merges_are_converted_if_the_class_fits_them(folder):
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(json.dumps(vocabulary | {"at": 256}))
    (folder / "merges.txt").write_text("#version: 0.2\na t\n")
    edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    tokenizer = Tokenizer(read_tokenizer(folder), None)
    assert tokenizer.encode("at", False) == [256]
    assert tokenizer.vocabulary(False).decode(tokenizer.encode(TEXT, False)) == TEXT
    edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer")
    with pytest.raises(ConfigError, match="class LlamaTokenizer does not fit its vocabulary"):
        read_tokenizer(folder)


def test_a_broken_tokenizer_model_is_named(folder):
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ConfigError, match=r"tokenizer\.model cannot be read as a SentencePiece"):
        read_tokenizer(folder)


def test_kimis_tiktoken_vocabulary_is_split_by_its_own_rule_without_running_its_code(tmp_path):
    han = "中".encode()
    merged = [b"12", b"123", b"1234", b"aB", b"ab", han[:2], han, b"a" + han]
    tokens = [*(bytes([byte]) for byte in range(256)), *merged]
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))
    (tmp_path / "tiktoken.model").write_bytes(b"".join(lines))
    (tmp_path / "tokenization_kimi.py").write_text("raise SystemExit")
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    listed = {"265": {"content": "[EOS]", "special": True}, "268": {"content": "<|im_user|>"}}
    code = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    config = {"added_tokens_decoder": listed, "eos_token": "[EOS]", "auto_map": code}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    spec = read_tokenizer(find_tokenizer(str(tmp_path), None))
    encode = tokenizers.Tokenizer.from_str(spec.definition.decode()).encode
    # Numbers end after three digits, a word before a capital, and Latin letters before Han ones.
    assert encode("1234aBab,a中<|im_user|>").ids == [257, 52, 97, 66, 260, 44, 97, 262, 268]
    assert (spec.eos_token_id, spec.chat_template, spec.warnings) == (265, "{{ messages }}", ())
