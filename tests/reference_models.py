"""Reference implementations of the backbones, following the papers' formulas without optimisations.

Each returns (outputs,) bag logits, (outputs,) maximum tile logits and (m, outputs) tile logits of an (m, d) bag.
"""

import math

import torch


def compute_dsmil(model, bag, first=None, value=None):
    """Evaluate DSMIL. `first` and `value` are the optional input and value layers of the paper's larger variant."""
    scores = bag @ model.score.weight.T + model.score.bias
    hidden = bag if first is None else first(bag).relu()
    queries = torch.tanh(model.query[2](torch.relu(model.query[0](hidden))))
    attention = torch.softmax(queries @ queries[scores.argmax(dim=0)].T / math.sqrt(128), dim=0)
    pooled = attention.T @ (hidden if value is None else value(hidden))
    return model.classify(pooled.flatten()), scores.max(dim=0).values, scores


def compute_abmil(model, bag):
    """Evaluate gated attention pooling."""
    scores, hidden = model.score(bag), torch.relu(model.embed(bag))
    (v, u), (v_bias, u_bias) = model.gates.weight.chunk(2), model.gates.bias.chunk(2)
    attention = torch.softmax(model.attend(torch.tanh(hidden @ v.T + v_bias) * torch.sigmoid(hidden @ u.T + u_bias)), 0)
    return model.classify((attention * hidden).sum(dim=0)), scores.max(dim=0).values, scores


def compute_frmil(model, bag):
    """Evaluate FRMIL with explicit convolved rows, keys and values."""
    scores, channel_count, side = model.score(bag), len(model.token), math.ceil(math.sqrt(len(bag)))
    bag = torch.nn.functional.pad(bag, (0, channel_count - bag.shape[1]))
    critical = bag[scores.max(dim=1).values.argmax()]
    residual = torch.relu(bag - critical)
    image = torch.cat([residual, residual[: side * side - len(bag)]]).T.reshape(1, channel_count, side, side)
    rows = torch.cat([model.token[None], (image + model.position(image)).reshape(channel_count, -1).T])
    query = model.query(critical)
    heads = zip(query.chunk(8), model.key(rows).chunk(8, dim=1), model.value(rows).chunk(8, dim=1), strict=True)
    output = query + torch.cat(
        [torch.softmax(keys @ q / math.sqrt(channel_count), dim=0) @ values for q, keys, values in heads]
    )
    return model.classify(output + torch.relu(model.output(output))), scores.max(dim=0).values, scores
