import re
from random import Random

from nextstate.data.pools import evenly
from nextstate.data.rendering import Renderer
from nextstate.data.tokenizer import load_tokenizer, longest_of, stock_passages, train_tokenizer
from nextstate.data.trajectory import Trajectory, Turn
from nextstate.envs.policy import WORDS

MENU = "".join(f'menu "{name}" ({40 * n}, 20, 39, 25)\n' for n, name in enumerate(["File", "Édit", "View", "Help"]))


def screens(word, domain="os"):
    turns = [Turn(action=f"write({n})", observation=f'{MENU}text "{word} {n}" focused\n{MENU}') for n in range(8)]
    return Trajectory(id=word, domain=domain, turns=turns)


def test_the_prefix_tree_matches_as_trying_each_phrase_longest_first():
    random = Random(0)

    def text(most):
        return "".join(random.choices("ab1 .(", k=random.randint(1, most)))

    def ends_whole(phrase, rest):
        return not any(kind(phrase[-1]) and kind(rest[:1]) for kind in (str.isalpha, str.isdigit))

    for _ in range(200):
        phrases, line = [text(4) for _ in range(30)], text(6)
        fitting = [each for each in phrases if line.startswith(each) and ends_whole(each, line[len(each) :])]
        found = re.match(longest_of(phrases), line)
        assert (found and found[0]) == max(fitting, key=len, default=None)


def test_what_one_episode_repeats_is_not_stock():
    passages = stock_passages([[turn.observation for turn in screens(word).turns] for word in WORDS[:20]], most=100)
    assert f'{MENU}text "' in passages
    assert not set(re.findall(r"\w+", " ".join(passages))) & set(WORDS[:20]) - {"text", "menu"}


def test_a_screens_boilerplate_takes_few_tokens_and_survives_saving(tmp_path):
    short = [Trajectory(id=word, domain="echo", turns=[Turn(action=f"say {word}", observation=word)]) for word in WORDS]
    train_tokenizer([*map(screens, WORDS[:20]), *short], 1200, "compact").save_pretrained(tmp_path)
    renderer = Renderer(load_tokenizer(tmp_path), "compact")
    assert len(renderer.tokenizer) <= 1200
    screen = screens(WORDS[0]).turns[3].observation
    assert len(renderer.encode(screen)) <= 5
    for text in (screen, screen[7:-9], screen.replace("File", "Files")):
        assert renderer.decode(renderer.encode(text)) == text


def test_a_sample_is_even_between_domains_while_they_last():
    pool = [screens(word, "large") for word in WORDS[:6]] + [screens(word, "small") for word in WORDS[6:8]]
    ordered = evenly(pool, lambda _: 1)
    assert [each.domain for each in ordered[:5]] == ["large", "small", "large", "small", "large"]
    assert [each for each in ordered if each.domain == "large"] == pool[:6]
