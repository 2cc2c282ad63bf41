from random import Random

from llathe.engine.speculation.prompt_lookup import Lookup

LENGTH = 5


def replay(prompt, answer):
    """The steps that `answer` takes, and the draft tokens that are wasted on the way."""
    tokens, steps, wasted = list(prompt), 0, 0
    lookup, whole = Lookup(tokens), prompt + answer
    while len(tokens) < len(whole):
        chance = lookup.match()
        draft = lookup.draft(sum(chance**n >= 0.4 for n in range(1, LENGTH + 1)))
        while draft and whole[len(tokens) :][:1] == draft[:1]:
            tokens.append(draft.pop(0))
        tokens += whole[len(tokens) :][:1]
        steps, wasted = steps + 1, wasted + len(draft)
    return steps, wasted


def test_a_copy_with_an_edit_takes_a_step_for_each_draft():
    text = Random(0).sample(range(200_000), 300)
    steps, wasted = replay(text, [*text[:150], 1, 2, *text[155:]])
    assert steps < 300 / (LENGTH + 1) + 20
    assert wasted <= 2 * LENGTH


def test_a_short_cycle_runs_on_into_its_own_draft():
    lookup = Lookup([1, 2] * 20)
    assert lookup.match() == lookup.match() == 0.9
    assert lookup.draft(5) == [1, 2, 1, 2, 1]


def test_nothing_is_proposed_without_a_match():
    for tokens in ([5], list(range(50))):
        assert Lookup(tokens).match() == 0


def test_it_backs_off_from_matches_that_lead_nowhere_and_comes_back():
    random = Random(1)
    noise = random.choices(range(4), k=2000)  # Full of matches long enough to try.
    assert replay(noise[:1000], noise[1000:])[1] < 200
    text = random.sample(range(1000, 9000), 200)
    assert replay(text, noise + text)[0] < replay(text, noise)[0] + 60
