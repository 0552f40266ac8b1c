"""Faults in what transformers keeps between the hybrid canary's steps. As a pytest plugin, it plants $STATE_FAULT."""

import os

BITS_LAYER, FIRST_ATTENTION, SECOND_ATTENTION = 2, 1, 3


def forget_the_recurrent_state(cache):
    state_of(cache.layers[BITS_LAYER].recurrent_states).zero_()


def forget_the_window(cache):
    state_of(cache.layers[BITS_LAYER].conv_states).zero_()


def lose_the_prompt(cache):
    cache.layers[FIRST_ATTENTION].values[:, :, 4:8] = 0


def lose_the_second_layer(cache):
    cache.layers[SECOND_ATTENTION].values.zero_()


def losing_slots_after(prompt):
    def lose(cache):
        cache.layers[SECOND_ATTENTION].values[:, :, len(prompt) :] = 0

    return lose


def state_of(states):
    """Some releases of transformers keep several states for a layer."""
    return states[0] if isinstance(states, dict) else states


def pytest_runtest_call():
    from tqconf.canaries import CANARIES
    from tqconf.e2e.reference_server import _load

    fault = globals()[os.environ["STATE_FAULT"]]
    _load(CANARIES["hybrid"], "cpu").register_forward_hook(lambda model, inputs, output: fault(output.past_key_values))
