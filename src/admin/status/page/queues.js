// How full the pool and its queues are, and what the hold knows of sessions.

import { byId, h, patch } from "./dom.js";
import { count, counted, duration, percent } from "./format.js";
import { figure, plainTable } from "./table.js";

const COLUMNS = [figure("Priority", "priority"), figure("Waiting", "requests"), figure("Limit", "max_requests"), figure("Bytes", "bytes")];

function saturationText({ saturation, flow_control: flow }) {
  const level = saturation == null ? "No endpoint can serve" : `Saturation is ${percent(saturation)}`;
  if (!flow) return `${level}. Flow control is off, so nothing waits for that.`;
  const rule = saturation == null ? `${level}, so requests wait.` : `${level}, and requests wait from ${percent(flow.ceiling)}.`;
  return flow.queues.length ? rule : `${rule} Nothing waits.`;
}

function holdText({ hold, endpoints, shadow }) {
  const held = shadow ? `usher would have held ${counted(hold.ends.shadow, "request")}` : `usher holds ${counted(hold.requests, "request")}`;
  return `The live sessions would fill ${hold.endpoints_needed.toFixed(1)} endpoints, of ${count(endpoints.length)}. ` +
    `A paused session's history is kept for ${duration(hold.lease_ms)}. ${held} that would evict such a history.`;
}

export function showQueues(data) {
  const queues = data.flow_control?.queues ?? [];
  patch(byId("queues"),
    h("p", {}, saturationText(data)),
    queues.length > 0 && plainTable("Queues", COLUMNS, queues, (queue) => queue.priority),
    (data.hold.lease_ms != null || data.hold.requests > 0) && h("p", {}, holdText(data)));
}
