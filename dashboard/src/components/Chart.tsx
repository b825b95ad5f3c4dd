import type { JSX } from "preact";
import { useEffect, useRef } from "preact/hooks";
import Plot from "uplot";
import type { Sample } from "../events";
import { useBrowserState } from "../hooks";

const HEIGHT = 120;
const SHORTEST_SECONDS = 60;
const DARK = matchMedia("(prefers-color-scheme: dark)");
const isDark = () => DARK.matches;

export interface Figure {
  title: string;
  lines: [label: string, key: keyof Sample][];
  format: (value: number) => string;
  /** The scale goes at least this far, so that noise does not fill it. */
  least: number;
}

function options({ lines, format, least }: Figure, element: HTMLElement): Plot.Options {
  const colour = (name: string) => getComputedStyle(element).getPropertyValue(name);
  const top = (most: number) => least * 2 ** Math.max(0, Math.ceil(Math.log2((most || 1) / least)));
  return {
    width: element.clientWidth,
    height: HEIGHT,
    padding: [10, 0, 10, 0],
    legend: { show: false },
    cursor: { show: false },
    scales: {
      x: { range: (_, first, last) => [Math.min(first, last - SHORTEST_SECONDS), last] },
      y: { range: (_, __, most) => [0, top(most)] },
    },
    axes: [
      { show: false },
      {
        size: 76,
        stroke: colour("--muted"),
        ticks: { show: false },
        grid: { stroke: colour("--line"), width: 1 },
        splits: (_, __, ___, most) => [0, most / 2, most],
        values: (_, values) => values.map(format),
      },
    ],
    series: [{}, ...lines.map((_, at) => ({ stroke: colour(`--series-${at}`), width: 2, points: { show: false } }))],
  };
}

export function Chart({ figure, samples }: { figure: Figure; samples: Sample[] }): JSX.Element {
  const place = useRef<HTMLDivElement>(null);
  const plot = useRef<Plot>(null);
  const dark = useBrowserState(DARK, "change", isDark);
  // A canvas keeps the colours of the old theme.
  useEffect(() => {
    const element = place.current as HTMLElement;
    const chart = new Plot(options(figure, element), [], element);
    const sizes = new ResizeObserver(() => chart.setSize({ width: element.clientWidth, height: HEIGHT }));
    sizes.observe(element);
    plot.current = chart;
    return () => {
      sizes.disconnect();
      chart.destroy();
    };
  }, [figure, dark]);
  useEffect(() => {
    const columns = figure.lines.map(([, key]) => samples.map((sample) => sample[key]));
    plot.current?.setData([samples.map((sample) => sample.time), ...columns]);
  });
  return (
    <figure class="card">
      <figcaption>
        <h3>{figure.title}</h3>
        {figure.lines.map(([label, key], at) => {
          const value = samples.at(-1)?.[key];
          return (
            value != null && (
              <span key={key} class={`series-${at}`}>
                {label} <b>{figure.format(value)}</b>
              </span>
            )
          );
        })}
      </figcaption>
      <div ref={place} class="plot" />
    </figure>
  );
}
