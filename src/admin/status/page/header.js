// Says how old the figures are, in a bar that stays in view, and makes old ones look old.

import { byId, h, patch } from "./dom.js";
import { age, clock } from "./format.js";

const OLD_MS = 10_000;

export function showHeader({ data, readAt, failure, isPaused }) {
  const elapsed = Date.now() - readAt;
  const isOld = data != null && (failure != null || elapsed > OLD_MS);
  const consequence = data ? `The figures below are from ${clock(data.time)}, and may no longer hold.` : "Nothing is known of the pool.";
  const warning = failure ?? (isOld && (isPaused ? "The page is paused" : "The page has had no fresh figures"));
  document.body.classList.toggle("old", isOld);
  patch(byId("problem"), warning && h("p", {}, `${warning}. ${consequence}`));
  patch(byId("pause"), isPaused ? "Resume" : "Pause");
  if (!data) return;
  // A selection must not stop this, as it does other text.
  byId("age").textContent = `${isPaused ? "Paused; read" : "Read"} ${age(elapsed)} ago`;
  patch(byId("pool"), data.pool);
  document.title = `${isOld ? "(old) " : data.summary.well ? "" : "⚠ "}usher: ${data.pool}`;
}
