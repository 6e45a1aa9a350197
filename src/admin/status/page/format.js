// Numbers and times as people read them. What is unknown is a dash.

const known = (format) => (value) => (value == null ? "–" : format(value));
const [whole, fine] = [0, 3].map((digits) => new Intl.NumberFormat("en", { maximumFractionDigits: digits }));
const clockFormat = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const dayFormat = new Intl.DateTimeFormat("en-GB", { dateStyle: "medium", timeStyle: "medium" });

export const count = known((n) => (n < 100 ? fine : whole).format(n));
export const counted = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;
export const rate = known((n) => `${n < 100 ? +n.toPrecision(2) : count(n)}/s`);
export const percent = known((share) => (share > 0 && share < 0.005 ? "<1%" : `${Math.round(share * 100)}%`));
export const brief = (n) => (n < 1024 ? `${n}` : n < 2 ** 20 ? `${Math.round(n / 1024)}k` : `${+(n / 2 ** 20).toFixed(1)}M`);

/** A span of time, to the second at best. */
export function age(ms) {
  const [seconds, minutes, hours] = [1e3, 60e3, 3600e3].map((unit) => Math.floor(Math.max(ms, 0) / unit));
  if (seconds < 120) return `${seconds} s`;
  if (minutes < 120) return `${minutes} min`;
  return hours < 48 ? `${hours} h ${minutes % 60} min` : `${Math.floor(hours / 24)} days`;
}

export const duration = known((ms) => (ms < 1000 ? `${Math.round(ms)} ms` : ms < 120e3 ? `${+(ms / 1000).toFixed(1)} s` : age(ms)));

/** A time in the reader's zone, with its date unless that is today. */
export function clock(time) {
  const date = new Date(time);
  return (date.toDateString() === new Date().toDateString() ? clockFormat : dayFormat).format(date);
}

/** `now` is usher's time, since the reader's clock may differ. */
export const since = (time, now) => `since ${clock(time)}, for ${age(new Date(now) - new Date(time))}`;

export const modelName = (name) => name || "(not read)";
