// A chart's arithmetic: round ticks, smoothing, and the point nearest a step.

/**
 * Round values that span `low` to `high`, in about `wanted` gaps that are multiples of `unit`'s digits.
 * A constant gets room above it, up to `top`.
 */
export function ticks(low, high, wanted, unit = 1, top = Infinity) {
  if (high - low <= Math.abs(high) * 1e-9)
    [low, high] = [Math.min(0, low), Math.min(top, Math.max(0, high) * 1.2 || 1)];
  const rough = (high - low) / wanted / unit;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = unit * power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.8);
  const [first, last] = [Math.floor(low / gap), Math.ceil(high / gap - 1e-9)];
  return Array.from({ length: last - first + 1 }, (_, index) =>
    Number(((first + index) * gap).toPrecision(12)),
  );
}

/** The same on a logarithmic axis. */
export function logTicks(low, high, top = Infinity) {
  if (low === top) low /= 2;
  const [first, last] = [Math.floor(Math.log10(low)), Math.floor(Math.log10(high)) + 1];
  const [factors, stride] = [last - first > 3 ? [1] : [1, 2, 5], Math.ceil((last - first) / 6)];
  const all = [];
  for (let power = first; power < last + stride; power += stride) {
    all.push(...factors.map((factor) => Number(`${factor}e${power}`)));
  }
  return all.slice(
    Math.max(
      0,
      all.findLastIndex((tick) => tick <= low),
    ),
    all.findIndex((tick) => tick > high || tick === top) + 1,
  );
}

/** A centred moving mean, whose window narrows at the start, where a loss falls fastest. */
export function smoothed(values) {
  const widest = Math.min(10, Math.floor(values.length / 12));
  return values.map((_, index) => {
    const reach = Math.min(widest, index);
    const near = values.slice(index - reach, index + reach + 1);
    return near.reduce((sum, value) => sum + value) / near.length;
  });
}

export function nearest(steps, step) {
  const after = steps.findIndex((each) => each >= step);
  if (after <= 0) return after ? steps.length - 1 : 0;
  return steps[after] - step < step - steps[after - 1] ? after : after - 1;
}
