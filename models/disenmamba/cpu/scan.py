"""The selective scan on whole sequences, forward and backward."""

import numpy as np

from oddflow.models.disenmamba.cpu.simd import (
    LANES,
    LOG2_E,
    Floats,
    accumulate,
    exp2,
    kernel,
    load,
    repeat,
    spread,
    store,
    total,
)


@kernel
def _states(u: Floats, step: Floats, a: Floats, b: Floats, states: Floats) -> None:
    size, channels = a.shape
    states[:size] = 0
    for t in range(len(u)):
        for e in range(0, channels, LANES):
            dt = load(step, t, e)
            drive = dt * load(u, t, e)
            for n in range(size):
                decay = exp2(dt * LOG2_E * load(a, n, e))
                h = decay * load(states, t * size + n, e) + drive * repeat(b, t, n)
                store(states, (t + 1) * size + n, e, h)


@kernel
def scan_forward(u: Floats, step: Floats, a: Floats, b: Floats, c: Floats, y: Floats) -> None:
    size, channels = a.shape
    states = np.empty((size, channels), np.float32)
    for i in range(len(u)):
        states[:] = 0
        ui, si, bi, ci, yi = u[i], step[i], b[i], c[i], y[i]
        for t in range(len(ui)):
            for e in range(0, channels, LANES):
                dt = load(si, t, e)
                drive = dt * load(ui, t, e)
                out = spread(0.0)
                for n in range(size):
                    decay = exp2(dt * LOG2_E * load(a, n, e))
                    h = decay * load(states, n, e) + drive * repeat(bi, t, n)
                    store(states, n, e, h)
                    out += h * repeat(ci, t, n)
                store(yi, t, e, out)


@kernel
def scan_backward(
    u: Floats,
    step: Floats,
    a: Floats,
    b: Floats,
    c: Floats,
    dy: Floats,
    du: Floats,
    dstep: Floats,
    da: Floats,
    db: Floats,
    dc: Floats,
) -> None:
    size, channels = a.shape
    states = np.empty(((u.shape[1] + 1) * size, channels), np.float32)
    carried = np.empty((size, channels), np.float32)
    sums = np.empty((2 * size, LANES), np.float32)
    for i in range(len(u)):
        ui, si, bi, ci, dyi, dui, dsi, dai = (
            u[i],
            step[i],
            b[i],
            c[i],
            dy[i],
            du[i],
            dstep[i],
            da[i],
        )
        _states(ui, si, a, bi, states)
        carried[:] = 0
        dai[:] = 0
        for t in range(len(ui) - 1, -1, -1):
            for n in range(2 * size):
                store(sums, n, 0, spread(0.0))
            for e in range(0, channels, LANES):
                dt, x, g = load(si, t, e), load(ui, t, e), load(dyi, t, e)
                ddrive, ddt = spread(0.0), spread(0.0)
                for n in range(size):
                    dh = load(carried, n, e) + g * repeat(ci, t, n)
                    accumulate(sums, n, 0, dh * (dt * x))
                    accumulate(sums, size + n, 0, g * load(states, (t + 1) * size + n, e))
                    ddrive += dh * repeat(bi, t, n)
                    dh *= exp2(dt * LOG2_E * load(a, n, e))
                    store(carried, n, e, dh)
                    dexponent = dh * load(states, t * size + n, e)
                    ddt += dexponent * load(a, n, e)
                    accumulate(dai, n, e, dexponent * dt)
                store(dui, t, e, ddrive * dt)
                store(dsi, t, e, ddt + ddrive * x)
            for n in range(size):
                db[i, t, n] = total(load(sums, n, 0))
                dc[i, t, n] = total(load(sums, size + n, 0))
