"""Train the decoder of train_decoder.py, then take one step of GRPO with the prompt computed once.

    python -m examples.grpo        # takes the options of train_decoder.py

The reward is the share of letters in a completion. In the first step after sampling, GRPO's ratio
is 1, so its gradient is that of the log-probabilities, weighted by the advantages.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

from examples import generate, train_decoder

PROMPT, GROUP, LENGTH = b"def main(arguments):\n    return ", 8, 16
STEP = 0.05


def shared(model, prompt, completions):
    """The logits that predict each token of the completions, from one row that holds them all."""
    (group, length), start = completions.shape, len(prompt)
    tokens = jnp.concatenate([prompt, completions.ravel()])[None]
    branches = np.repeat(np.arange(group + 1), [start] + [length] * group)[None]
    positions = np.concatenate([np.arange(start), np.tile(start + np.arange(length), group)])
    model = model._replace(attend=partial(model.attend, branches=branches))
    (logits,) = train_decoder.logits_of(*model, tokens, None, positions)
    predictors = start - 1 + np.arange(group * length).reshape(group, length)
    predictors[:, 0] = start - 1  # The prompt's last token predicts the first of each.
    return logits[predictors]


def repeated(model, prompt, completions):
    """The same from a row for each completion, which computes the prompt again and again."""
    tokens = jnp.concatenate([jnp.tile(prompt, (len(completions), 1)), completions], axis=1)
    return train_decoder.logits_of(*model, tokens, None)[:, len(prompt) - 1 : -1]


def loss(model, predict, parameters, prompt, completions, advantages):
    logits = predict(model._replace(parameters=parameters), prompt, completions)
    surprise = optax.softmax_cross_entropy_with_integer_labels(logits, completions)
    return (advantages[:, None] * surprise).mean()


def gradients(model, predict, *group):
    return jax.jit(jax.grad(partial(loss, model, predict)))(model.parameters, *group)


def difference(found, right):
    """The distance between two gradients, as a share of the second's length."""
    found, right = (np.concatenate([x.ravel() for x in jax.tree.leaves(y)]) for y in (found, right))
    return np.linalg.norm(found - right) / np.linalg.norm(right)


def main(arguments=None):
    """The loss before and after the step."""
    model, _ = train_decoder.main(arguments)
    completions = generate.generate(model, [PROMPT] * GROUP, LENGTH, jax.random.key(0))
    rewards = np.float32([np.mean([bytes([x]).isalpha() for x in row]) for row in completions])
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
    group = np.int32(list(PROMPT)), completions, advantages

    found = gradients(model, shared, *group)
    gap = difference(found, gradients(model, repeated, *group))
    print(f"The gradients differ by {gap:.1%} from those with a prompt for each completion.")
    tuned = jax.tree.map(lambda x, gradient: x - STEP * gradient, model.parameters, found)
    evaluate = jax.jit(partial(loss, model, shared))
    before, after = (float(evaluate(x, *group)) for x in (model.parameters, tuned))
    print(f"One step took GRPO's loss from {before:.3f} to {after:.3f}.")
    return before, after


if __name__ == "__main__":
    main()
