"""The ways in which a request is dressed with fields. To exercise another field, add it to `Fields` and a style here.

A field that changes logits goes with a prompt that ends in dice, since their logits are known and close together.
"""

from collections.abc import Callable
from dataclasses import replace
from random import Random
from typing import Any

import numpy as np

from tqconf.canaries.dice import logits_after
from tqconf.canaries.pieces import THINK, THINK_END
from tqconf.canaries.rule import continuation
from tqconf.canaries.tokenizer import encode
from tqconf.canaries.vocabulary import DICE, END_OF_TEXT, FILLERS, WORDS
from tqconf.traffic.profile import Profile
from tqconf.traffic.prompts import Turn, prompt_of
from tqconf.traffic.schedule import Repetition, Request

Style = Callable[[Request, Random, Profile], Request]
DICE_IN_A_PROMPT = 4
MOST_THROWS = 48  # llama-server's penalties look back 64 tokens
ENDLESS = 4000  # tokens that nobody waits for


def _with(request: Request, **fields: Any) -> Request:
    return replace(request, fields=replace(request.fields, **fields))


def _throwing(request: Request, random: Random, **fields: Any) -> Request:
    prompt = [*request.prompt[:-DICE_IN_A_PROMPT], *random.choices(DICE, k=DICE_IN_A_PROMPT)]
    return _with(replace(request, prompt=prompt, max_tokens=min(request.max_tokens, MOST_THROWS)), **fields)


def plain(request: Request, random: Random, profile: Profile) -> Request:
    return request


def siblings(request: Request, random: Random, profile: Profile) -> Request:
    return _with(request, n=min(random.randint(2, 3), profile.at_once), temperature=0.6, top_k=1)


def stop_string(request: Request, random: Random, profile: Profile, tokens: int = 1) -> Request:
    """Stop at some tokens. Of the other stop strings, one is shorter, and one only begins like the answer."""
    answer = continuation(request.prompt, request.max_tokens)
    text = profile.text_of(*answer)
    at = random.randrange(1, len(answer) - tokens - 1)
    stop = profile.text_of(*answer[at : at + tokens])
    absent = profile.text_of(FILLERS[-1])
    near_miss = profile.text_of(random.choice(answer), FILLERS[-1])
    is_unique = text.count(stop) == 1 and absent not in text  # a name can be the start of a longer one
    return _with(request, stop=[near_miss, stop, absent] if is_unique else None)


def stop_string_across_steps(request: Request, random: Random, profile: Profile) -> Request:
    """A stream has to hold back the start of this one."""
    return _with(stop_string(request, random, profile, tokens=5), stream=True)


def several_prompts(request: Request, random: Random, profile: Profile) -> Request:
    other, _ = prompt_of([Turn(random.getrandbits(32), 0, request.max_tokens)])
    return _with(request, more_prompts=[other], n=min(2, profile.at_once), temperature=0.6, top_k=1, stream=True)


def stop_string_too_early(request: Request, random: Random, profile: Profile) -> Request:
    first, *others = map(profile.text_of, continuation(request.prompt, request.max_tokens))
    return _with(request, stop=None if first in "".join(others) else [first], min_tokens=4)


def stop_string_at_min_tokens(request: Request, random: Random, profile: Profile) -> Request:
    """Have one stop string just too early, and one just late enough."""
    answer = continuation(request.prompt, request.max_tokens)
    at = random.randrange(2, len(answer) - 1)
    stops = [profile.text_of(token) for token in answer[at - 1 : at + 1]]
    is_unique = all(profile.text_of(*answer).count(stop) == 1 for stop in stops)
    return _with(request, stop=stops if is_unique else None, min_tokens=at)


def two_stop_strings(request: Request, random: Random, profile: Profile) -> Request:
    """The one that comes first in the answer is listed last. A verify step may bring both."""
    stopped = stop_string_at_min_tokens(request, random, profile)
    return _with(stopped, stop=stopped.fields.stop and stopped.fields.stop[::-1], min_tokens=0)


def end_of_text(request: Request, random: Random, profile: Profile) -> Request:
    """Have the model end its answer itself, in the middle of a verify step if there is one."""
    count = random.randint(3, 8)
    prompt, _ = prompt_of([Turn(random.getrandbits(32), 0, count)])
    last = continuation(prompt, count)[-1]
    return replace(request, prompt=[END_OF_TEXT if token == last else token for token in prompt], max_tokens=12)


def end_of_text_ignored(request: Request, random: Random, profile: Profile) -> Request:
    ending = end_of_text(request, random, profile)
    return _with(replace(ending, max_tokens=len(continuation(ending.prompt, ending.max_tokens))), ignore_eos=True)


def end_of_text_too_early(request: Request, random: Random, profile: Profile) -> Request:
    """The model would end at once. min_tokens forbids that, which leaves one token that is allowed."""
    ending = end_of_text(request, random, profile)
    prompt = [*ending.prompt, *continuation(ending.prompt, ending.max_tokens)[:-1]]
    return _with(replace(ending, prompt=prompt, max_tokens=1), min_tokens=1, allowed_token_ids=[END_OF_TEXT, WORDS[0]])


def one_token(request: Request, random: Random, profile: Profile) -> Request:
    return replace(request, max_tokens=1)


def stop_token(request: Request, random: Random, profile: Profile) -> Request:
    stop = random.choice(continuation(request.prompt, request.max_tokens))
    return _with(request, stop_token_ids=[stop])


def stop_included(request: Request, random: Random, profile: Profile) -> Request:
    stopped = random.choice([stop_string, stop_string, stop_token])(request, random, profile)
    return _with(stopped, include_stop_str_in_output=True)


def min_tokens(request: Request, random: Random, profile: Profile) -> Request:
    stops = random.sample(DICE, random.randint(1, 4))
    return _throwing(request, random, stop_token_ids=stops, min_tokens=random.randint(2, min(request.max_tokens, 12)))


def min_tokens_exactly(request: Request, random: Random, profile: Profile) -> Request:
    """Only two dice are no stop, and the likeliest after each is one. So the answer ends as soon as it may."""
    at = random.randrange(len(DICE))
    stops = [die for die in DICE if die not in (DICE[at], DICE[at - 3])]
    return _throwing(request, random, stop_token_ids=stops, min_tokens=random.randint(1, 7))


def looping(request: Request, random: Random, profile: Profile) -> Request:
    """Greedy dice go round in order. That pattern is just of a size that is looked for, or just too large."""
    size = len(DICE)
    least, most = random.choice([(size, size), (size, size), (1, size), (1, size - 1)])
    loop = Repetition(min_pattern_size=least, max_pattern_size=most, min_count=random.randint(2, 3))
    return _throwing(replace(request, max_tokens=24), random, repetition_detection=loop)


def sampled(request: Request, random: Random, profile: Profile) -> Request:
    return _throwing(request, random, temperature=random.choice([0.3, 0.6, 1.0, 1.5]))


def nearly_greedy(request: Request, random: Random, profile: Profile) -> Request:
    return _throwing(request, random, temperature=0.01)


def sampled_siblings(request: Request, random: Random, profile: Profile) -> Request:
    """They are long enough that two equal answers are no chance."""
    long = replace(request, max_tokens=max(request.max_tokens, 32))
    return _throwing(long, random, temperature=1.0, n=min(2, profile.at_once), seed=random.choice([None, 7]))


def seeded(request: Request, random: Random, profile: Profile) -> Request:
    return _with(Request(list(DICE), 12), temperature=1.0, seed=11)


def top_k(request: Request, random: Random, profile: Profile) -> Request:
    return _throwing(request, random, temperature=1.0, top_k=random.randint(2, 3))


def top_p(request: Request, random: Random, profile: Profile) -> Request:
    cut = random.choice([0.2, 0.43, 0.65])
    return _throwing(request, random, temperature=1.0, top_p=cut, top_k=profile.top_k_beside_top_p)


def min_p(request: Request, random: Random, profile: Profile) -> Request:
    return _throwing(request, random, temperature=1.0, min_p=random.choice([0.3, 0.7, 0.9]))


def _favouring(random: Random) -> dict[int, float]:
    """Return a bias with which one die comes again and again, until a penalty has grown large enough."""
    return {random.choice(DICE): random.uniform(2.5, 4)}


def frequency_penalty(request: Request, random: Random, profile: Profile) -> Request:
    """Greedy dice go round in order, and drafts are accepted. From the second round on, each count then matters."""
    return _throwing(
        replace(request, max_tokens=max(request.max_tokens, 16)), random, frequency_penalty=random.uniform(1, 2)
    )


def penalty_against_bias(request: Request, random: Random, profile: Profile) -> Request:
    return _throwing(request, random, frequency_penalty=random.uniform(0.3, 1), logit_bias=_favouring(random))


def negative_penalty(request: Request, random: Random, profile: Profile) -> Request:
    """Reward repeats, from the second round of the dice on. This needs no bias, which some servers refuse."""
    return _throwing(request, random, frequency_penalty=random.uniform(-2, -1.2))


def presence_penalty(request: Request, random: Random, profile: Profile) -> Request:
    return _throwing(request, random, presence_penalty=random.choice([-2, 1, 2]), temperature=1.0, top_k=2)


def repetition_penalty(request: Request, random: Random, profile: Profile) -> Request:
    return _throwing(request, random, repetition_penalty=random.choice([0.1, 2.0]))


def logit_bias(request: Request, random: Random, profile: Profile) -> Request:
    return _throwing(request, random, logit_bias={die: random.uniform(-1.5, 1.5) for die in random.sample(DICE, 3)})


def allowed_tokens(request: Request, random: Random, profile: Profile) -> Request:
    return _throwing(request, random, allowed_token_ids=random.sample(DICE, 3), temperature=random.choice([0, 1.0]))


def bad_words(request: Request, random: Random, profile: Profile) -> Request:
    """Forbid one die, and one pair of those that greedy decoding would throw."""
    request = _throwing(request, random)
    at = DICE.index(request.prompt[-1]) + random.choice([1, -1, -2, 3])  # one of them is often the answer's start
    single, first, second = (DICE[(at + step) % len(DICE)] for step in (0, 2, 3))
    return _with(request, bad_words=[profile.text_of(single), profile.text_of(first, second)])


def _before_the_dice(request: Request, markup: str, in_place_of: int = 1) -> Request:
    """Put markup before a prompt's last dice, in place of so many tokens."""
    start, dice = request.prompt[: -DICE_IN_A_PROMPT - in_place_of], request.prompt[-DICE_IN_A_PROMPT:]
    return replace(request, prompt=[*start, *encode(markup), *dice])


def _after_reasoning(request: Request, profile: Profile) -> Request:
    """With a reasoning parser, vLLM applies even a completion's grammar only after reasoning."""
    return _before_the_dice(request, THINK_END) if profile.reads_text else request


def thinking_budget(request: Request, random: Random, profile: Profile) -> Request:
    """Throw dice in a reasoning that the prompt has begun, until the sampler has to end it."""
    request, left = _throwing(request, random), random.randint(0, 6)
    thinking = replace(_before_the_dice(request, THINK), max_tokens=left + 1)
    return _with(thinking, thinking_token_budget=DICE_IN_A_PROMPT + left) if profile.reads_text else request


def budget_after_reasoning(request: Request, random: Random, profile: Profile) -> Request:
    """A budget changes nothing once the reasoning has ended."""
    request = _throwing(request, random, thinking_token_budget=2)
    return _before_the_dice(request, THINK + THINK_END, in_place_of=0) if profile.reads_text else request


def grammar(request: Request, random: Random, profile: Profile) -> Request:
    """Allow the likeliest die for a while and then forbid it, once at each place of a verify step."""
    request = _after_reasoning(_throwing(request, random, temperature=random.choice([0, 0, 1.0])), profile)
    runs = list(range(min(profile.drafts, 7) + 1)) if profile.drafts else [0, 1, 2]
    last = request.prompt[-1]
    allowed = []
    for run in [0, *random.sample(runs, len(runs))]:
        for place in range(run + 1):
            likeliest, *others = (DICE[face] for face in np.argsort(-logits_after(last)))
            allowed.append([likeliest, others[-1]] if place < run else random.sample(others[:3], 1))
            last = allowed[-1][0]
    return _with(replace(request, max_tokens=len(allowed) + random.choice([-1, 0, 1, 5])), structured_outputs=allowed)


def logprobs(request: Request, random: Random, profile: Profile) -> Request:
    return _throwing(request, random, logprobs=random.randint(1, 4), temperature=random.choice([0, 1.0]))


def own_logprobs(request: Request, random: Random, profile: Profile) -> Request:
    return _throwing(request, random, logprobs=0, temperature=1.0, return_token_ids=True)


def chosen_logprobs(request: Request, random: Random, profile: Profile) -> Request:
    chosen = random.sample(DICE, random.randint(1, 4))
    return _throwing(request, random, logprobs=len(chosen), logprob_token_ids=chosen, temperature=1.0)


def logprobs_until_a_stop(request: Request, random: Random, profile: Profile) -> Request:
    return _throwing(request, random, logprobs=2, stop_token_ids=[random.choice(DICE)])


def logprobs_until_a_stop_string(request: Request, random: Random, profile: Profile) -> Request:
    """The frontend cuts a verify step's tokens at the stop, and has to cut their scores with them."""
    request = _throwing(request, random, logprobs=2, stream=True)
    stop = DICE[(DICE.index(request.prompt[-1]) + random.randint(2, 4)) % len(DICE)]
    return _with(request, stop=[profile.text_of(stop)])


def siblings_that_stop(request: Request, random: Random, profile: Profile) -> Request:
    """They end at different times."""
    stops: list[dict[str, Any]] = [{"stop_token_ids": [DICE[0]]}, {"stop": [profile.text_of(DICE[0])]}]
    return _throwing(request, random, n=min(3, profile.at_once), temperature=1.0, logprobs=1, **random.choice(stops))


def logprobs_of_an_echo(request: Request, random: Random, profile: Profile) -> Request:
    """This is how lm-evaluation-harness scores a text."""
    scored = _with(replace(request, prompt=random.choices(DICE, k=12), max_tokens=4), echo=True, logprobs=2)
    return scored if profile.scores_chunks else request


def logprobs_of_a_cut(request: Request, random: Random, profile: Profile) -> Request:
    """They are the model's own, whatever the sampler does to its logits afterwards."""
    return _throwing(request, random, logprobs=3, temperature=0.5, top_k=2)


def with_a_past(request: Request, random: Random, profile: Profile) -> Request:
    """Have all that depends on where the prompt ends and on what the answer has said, which a preemption must keep."""
    request = penalty_against_bias(request, random, profile)
    request = _with(request, stop_token_ids=random.sample(DICE, 2), min_tokens=request.max_tokens - 6, logprobs=1)
    return _with(request, prompt_logprobs=1, stream=False) if profile.scores_chunks else request


def with_a_long_grammar(request: Request, random: Random, profile: Profile) -> Request:
    """Have a place in a grammar, which a preemption must keep."""
    request = _after_reasoning(_throwing(request, random), profile)
    return _with(request, structured_outputs=[random.sample(DICE, 2) for _ in range(request.max_tokens + 1)])


def scored_prompt(request: Request, random: Random, profile: Profile) -> Request:
    half = len(request.prompt) // 2
    prompt = [*request.prompt[:half], *random.choices(DICE, k=len(request.prompt) - half)]
    return _with(replace(request, prompt=prompt, max_tokens=4), prompt_logprobs=random.randint(1, 2), stream=False)


def scored_prompt_in_a_crowd(request: Request, random: Random, profile: Profile) -> Request:
    """vLLM scores the other prompts of that step too."""
    return scored_prompt(request, random, profile) if profile.scores_chunks else request


def uncached(request: Request, random: Random, profile: Profile) -> Request:
    """A prompt that is scored finds nothing in the prefix cache, so it resumes from its first token."""
    return _with(request, prompt_logprobs=0, stream=False)


def token_ids(request: Request, random: Random, profile: Profile) -> Request:
    return _with(
        request, return_token_ids=True, stream_interval=3 if "stream_interval" in profile.fields else None, stream=True
    )


def echo(request: Request, random: Random, profile: Profile) -> Request:
    return _with(request, echo=True)


def echo_of_siblings(request: Request, random: Random, profile: Profile) -> Request:
    return _with(several_prompts(request, random, profile), echo=True, stream=random.random() < 0.8)


def truncated(request: Request, random: Random, profile: Profile) -> Request:
    """Begin with the prompt backwards, which would give each word of a chain a second successor."""
    prompt = [*request.prompt[::-1], *request.prompt]
    return _with(replace(request, prompt=prompt), truncate_prompt_tokens=len(request.prompt))


def truncated_on_the_right(request: Request, random: Random, profile: Profile) -> Request:
    longer = replace(request, prompt=[*request.prompt, *random.choices(FILLERS, k=3)])
    return _with(longer, truncate_prompt_tokens=len(request.prompt), truncation_side="right")


def salted(request: Request, random: Random, profile: Profile) -> Request:
    return _with(request, cache_salt=random.choice("ab"))


def urgent(request: Request, random: Random, profile: Profile) -> Request:
    return _with(request, priority=random.choice([-2, -1, 1]))


def too_long(request: Request, random: Random, profile: Profile) -> Request:
    extra = profile.context + random.choice([0, 1, 100]) - len(request.prompt)
    return replace(request, prompt=[*random.choices(FILLERS, k=extra), *request.prompt])


def hang_up(request: Request, random: Random, profile: Profile) -> Request:
    return _with(replace(request, hang_up_after_tokens=random.randint(1, request.max_tokens // 2)), stream=True)


def siblings_hang_up(request: Request, random: Random, profile: Profile) -> Request:
    return _with(hang_up_unanswered(request, random, profile), n=min(2, profile.at_once), temperature=1.0, stream=True)


def hang_up_unanswered(request: Request, random: Random, profile: Profile) -> Request:
    """Leave while the request waits, or prefills, or decodes an answer that would go on and on."""
    endless = min(ENDLESS, profile.longest - len(request.prompt))
    seconds = random.choice([0.05, 0.1, 0.3])
    return replace(_throwing(request, random), max_tokens=endless, hang_up_after_seconds=seconds)


def combined(request: Request, random: Random, profile: Profile) -> Request:
    """Have several fields that change the logits, so that the order in which they are applied matters."""
    kinds = [[top_k, top_p, min_p], [logit_bias, allowed_tokens, bad_words], [frequency_penalty, repetition_penalty]]
    for kind in kinds:
        request = random.choice(kind)(request, random, profile)
    return _with(request, temperature=random.choice([0.5, 2.0]), logprobs=random.choice([None, 1]))


def greedy(request: Request, random: Random, profile: Profile) -> Request:
    return _throwing(request, random)


def stopped_long_before_its_limit(request: Request, random: Random, profile: Profile) -> Request:
    """Only the frontend sees a stop string, and it has to tell the engine."""
    stopped = _throwing(request, random, stop=[profile.text_of(random.choice(DICE))])
    return replace(stopped, max_tokens=min(ENDLESS, profile.longest - len(request.prompt)))


ONE_SETTING: list[Style] = [
    *(nearly_greedy, top_k, top_p, min_p, min_tokens_exactly, logit_bias, allowed_tokens, bad_words),
    *(negative_penalty, repetition_penalty),
]
CHANGING_LOGITS: list[Style] = [
    *(*ONE_SETTING, greedy, sampled, penalty_against_bias, presence_penalty, combined, combined, grammar),
    *(
        logprobs_until_a_stop_string,
        siblings_that_stop,
        chosen_logprobs,
        looping,
        thinking_budget,
        thinking_budget,
        budget_after_reasoning,
    ),
]
MIXED: list[Style] = [
    *(plain, siblings, several_prompts, token_ids, echo, truncated, salted, urgent, too_long, one_token),
    *(stop_string, stop_string_across_steps, stop_string_too_early, stop_string_at_min_tokens, two_stop_strings),
    *(stop_token, stop_included, min_tokens, end_of_text, end_of_text_ignored),
    *(logprobs, own_logprobs, logprobs_of_a_cut, logprobs_until_a_stop, logprobs_of_an_echo, scored_prompt_in_a_crowd),
    *(sampled_siblings, seeded, seeded, frequency_penalty, grammar, truncated_on_the_right, *CHANGING_LOGITS),
    *(end_of_text_too_early, echo_of_siblings, echo_of_siblings),
]
PREEMPTED: list[Style] = [plain, uncached, with_a_past, with_a_long_grammar]
CHURNING: list[Style] = [*[plain, uncached] * 3, siblings, stop_string, token_ids, *CHANGING_LOGITS]
HANGING_UP: list[Style] = [*[hang_up, hang_up_unanswered, plain] * 2, siblings_hang_up, stopped_long_before_its_limit]
