# Triton grows its tuples at compile time, and accepts no annotation that would tell mypy so.
# mypy: disable-error-code="assignment, var-annotated"
"""The selective scan, forward and backward.

`channels` is [views, state + rank + 2, inner]: A, the step's projection, its bias, and D.
A row of `selection` holds B, then C, then the low-rank step.
"""

import triton
import triton.language as tl

from oddflow.models.disenmamba.gpu.common import COMPILED, LOG2_E, narrowed, sigmoid, softplus


@triton.jit
def _columns(block: tl.tensor) -> tl.tensor:
    """A [lanes, n] block as n blocks of [lanes, 1]. Each lane's row stays in one thread."""
    if block.shape[1] == 1:
        result = (block.to(tl.float32),)
    else:
        even, odd = tl.split(tl.reshape(block, block.shape[0], block.shape[1] // 2, 2))
        evens, odds = _columns(even), _columns(odd)
        result = ()
        for i in tl.static_range(block.shape[1] // 2):
            result += (evens[i], odds[i])
    return result


@triton.jit
def _fetch(u: tl.tensor, selection: tl.tensor, s: tl.constexpr) -> tl.tensor:
    """One step's inputs, the selection in pieces of one load each."""
    pieces = ()
    for i in tl.static_range(s.selection // selection.shape[1]):
        pieces += (tl.load(selection + i * selection.shape[1]),)
    return tl.load(u), pieces


@triton.jit
def _decays(step: tl.tensor, rates: tl.tensor, s: tl.constexpr) -> tl.tensor:
    """exp(step * A) for each state. `rates` is A * log2(e)."""
    decays = (tl.exp2(step * rates[0]),)
    for n in tl.static_range(1, s.state):
        if s.fixed_decay:
            decays += (decays[n // 2] * decays[(n - 1) // 2],)
        else:
            decays += (tl.exp2(step * rates[n]),)
    return decays


@triton.jit(do_not_specialize=["sequences", "segment"])
def scan_kernel(
    u: tl.tensor,
    selection: tl.tensor,
    channels: tl.tensor,
    y: tl.tensor,
    summaries: tl.tensor,
    checkpoints: tl.tensor,
    sequences: tl.tensor,
    segment: tl.tensor,
    s: tl.constexpr,
    lanes: tl.constexpr,
    per_lane: tl.constexpr,
    interval: tl.constexpr,
    ahead: tl.constexpr,
    unroll: tl.constexpr,
) -> None:
    """Each thread keeps the whole state of `per_lane` channels in its registers.

    A few long sequences would leave the GPU idle, so they are cut into segments and scanned
    twice. The first launch has no y: it fills `summaries`, [sequences, segments, state + 1, inner],
    with each segment's last state from a start of zero, and the sum of its steps. The second
    starts each segment from the summaries before it.

    y may be u. `checkpoints` takes the state every `interval` steps, a divisor of the tokens.
    """
    lane = tl.program_id(0) * lanes + tl.arange(0, lanes)[:, None]
    per_sequence: tl.constexpr = s.inner // per_lane
    exists = lane // per_sequence < sequences
    sequence = tl.minimum(lane // per_sequence, sequences - 1).to(tl.int64)
    e = lane % per_sequence * per_lane + tl.arange(0, per_lane)[None, :]
    piece: tl.constexpr = 128 // selection.dtype.element_ty.primitive_bitwidth
    start = tl.program_id(1) * segment
    stop = tl.minimum(start + segment, s.tokens)
    first = sequence * s.tokens + start
    own_u = u + first * s.inner + lane % per_sequence * per_lane
    u += first * s.inner + e
    # Between them, the lanes of a sequence prefetch a whole row.
    own_selection = (
        selection + first * s.selection + lane % per_sequence * s.selection // per_sequence
    )
    selection += first * s.selection + tl.arange(0, piece)[None, :]

    channels += sequence % s.views * ((s.state + s.rank + 2) * s.inner) + e
    rates, projection, h = (), (), ()
    for n in tl.static_range(s.state):
        rates += (tl.load(channels + n * s.inner) * LOG2_E,)
        h += (tl.zeros((lanes, per_lane), tl.float32),)
    for r in tl.static_range(s.rank):
        projection += (tl.load(channels + (s.state + r) * s.inner),)
    bias = tl.load(channels + (s.state + s.rank) * s.inner)
    skip = tl.load(channels + (s.state + s.rank + 1) * s.inner)

    summaries += sequence * tl.cdiv(s.tokens, segment) * ((s.state + 1) * s.inner) + e
    if y is not None:
        for before in range(tl.program_id(1)):
            summary = summaries + before * ((s.state + 1) * s.inner)
            across, joined = _decays(tl.load(summary + s.state * s.inner), rates, s), ()
            for n in tl.static_range(s.state):
                joined += (across[n] * h[n] + tl.load(summary + n * s.inner),)
            h = joined
        y += first * s.inner + e
    if checkpoints is not None:
        checkpoints += sequence * (s.tokens // interval * s.state * s.inner) + e

    elapsed = tl.zeros((lanes, per_lane), tl.float32)
    next_x, next_pieces = _fetch(u, selection, s)
    for t in tl.range(start, stop, loop_unroll_factor=unroll):
        x, pieces = next_x.to(tl.float32), next_pieces
        next_x, next_pieces = _fetch(u + s.inner, selection + s.selection, s)
        if COMPILED and ahead > 0:
            _prefetch(own_u + ahead * s.inner)
            _prefetch(own_selection + ahead * s.selection)
        u += s.inner
        own_u += s.inner
        selection += s.selection
        own_selection += s.selection
        if checkpoints is not None and t % interval == 0:
            for n in tl.static_range(s.state):
                tl.store(checkpoints + (t // interval * s.state + n) * s.inner, h[n])

        chosen = ()
        for i in tl.static_range(s.selection // piece):
            chosen += _columns(pieces[i])
        step = bias
        for r in tl.static_range(s.rank):
            step += chosen[2 * s.state + r] * projection[r]
        step = softplus(step)
        decays, drive, output, updated = _decays(step, rates, s), step * x, skip * x, ()
        for n in tl.static_range(s.state):
            updated += (decays[n] * h[n] + drive * chosen[n],)
            output += updated[n] * chosen[s.state + n]
        h = updated
        if y is None:
            elapsed += step
        else:
            tl.store(y, narrowed(output, y), exists)
            y += s.inner

    if y is None:
        summaries += tl.program_id(1) * ((s.state + 1) * s.inner)
        for n in tl.static_range(s.state):
            tl.store(summaries + n * s.inner, h[n])
        tl.store(summaries + s.state * s.inner, elapsed)


@triton.jit
def _prefetch(pointers: tl.tensor) -> None:
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def scan_backward_kernel(
    u: tl.tensor,
    selection: tl.tensor,
    channels: tl.tensor,
    checkpoints: tl.tensor,
    d_y: tl.tensor,
    d_selection: tl.tensor,
    d_channels: tl.tensor,
    s: tl.constexpr,
    group: tl.constexpr,
    interval: tl.constexpr,
) -> None:
    """One sequence's `group` channels, last step first. d_y becomes the gradient of u.

    The states of `interval` steps are recomputed into registers from each checkpoint.
    d_selection is [sequences, groups, tokens, selection]; d_channels has one matrix a sequence.
    """
    groups: tl.constexpr = s.inner // group
    sequence = tl.cast(tl.program_id(0) // groups, tl.int64)
    e = tl.program_id(0) % groups * group + tl.arange(0, group)[None, :]
    n = tl.arange(0, s.state)[:, None]
    size: tl.constexpr = (s.state + s.rank + 2) * s.inner
    chunks: tl.constexpr = s.tokens // interval
    u += sequence * (s.tokens * s.inner) + e
    d_y += sequence * (s.tokens * s.inner) + e
    selection += sequence * (s.tokens * s.selection)
    d_selection += tl.cast(tl.program_id(0), tl.int64) * (s.tokens * s.selection)
    checkpoints += sequence * (chunks * s.state * s.inner) + n * s.inner + e
    channels += sequence % s.views * size + e

    rates = tl.load(channels + n * s.inner)
    bias = tl.load(channels + (s.state + s.rank) * s.inner)
    skip = tl.load(channels + (s.state + s.rank + 1) * s.inner)
    d_h, d_rates = tl.zeros_like(rates), tl.zeros_like(rates)
    d_bias, d_skip = tl.zeros_like(bias), tl.zeros_like(bias)
    projection, d_projection = (), ()
    for r in tl.static_range(s.rank):
        projection += (tl.load(channels + (s.state + r) * s.inner),)
        d_projection += (tl.zeros_like(bias),)

    for done in range(chunks):
        start = (chunks - 1 - done) * interval
        states, saved = (tl.load(checkpoints + (chunks - 1 - done) * (s.state * s.inner)),), ()
        for i in tl.static_range(interval):
            t = start + i
            row = selection + t * s.selection
            raw, lows = bias, ()
            for r in tl.static_range(s.rank):
                lows += (tl.load(row + 2 * s.state + r),)
                raw += lows[r] * projection[r]
            step, x, b = softplus(raw), tl.load(u + t * s.inner), tl.load(row + n)
            states += (tl.exp2(step * LOG2_E * rates) * states[i] + step * x * b,)
            d_output = tl.load(d_y + t * s.inner)
            saved += ((t, raw, lows, step, x, b, tl.load(row + s.state + n), d_output),)

        for i in tl.static_range(interval - 1, -1, -1):
            t, raw, lows, step, x, b, c, d_output = saved[i]
            d_row = d_selection + t * s.selection
            d_h += d_output * c
            tl.store(d_row + n, tl.sum(d_h * (step * x), 1, keep_dims=True))
            tl.store(d_row + s.state + n, tl.sum(d_output * states[i + 1], 1, keep_dims=True))
            d_drive = tl.sum(d_h * b, 0, keep_dims=True)
            d_h *= tl.exp2(step * LOG2_E * rates)
            d_exponent = d_h * states[i]
            if not s.fixed_decay:
                d_rates += d_exponent * step
            d_raw = (tl.sum(d_exponent * rates, 0, keep_dims=True) + d_drive * x) * sigmoid(raw)
            tl.store(d_y + t * s.inner, d_drive * step + d_output * skip)
            d_skip += d_output * x
            d_bias += d_raw
            summed = ()
            for r in tl.static_range(s.rank):
                tl.store(d_row + 2 * s.state + r, tl.sum(d_raw * projection[r]))
                summed += (d_projection[r] + d_raw * lows[r],)
            d_projection = summed

    d_channels += sequence * size + e
    tl.store(d_channels + n * s.inner, d_rates)
    for r in tl.static_range(s.rank):
        tl.store(d_channels + (s.state + r) * s.inner, d_projection[r])
    tl.store(d_channels + (s.state + s.rank) * s.inner, d_bias)
    tl.store(d_channels + (s.state + s.rank + 1) * s.inner, d_skip)
