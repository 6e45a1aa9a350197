// Says in words what happened to one request, and why it went where it did.

import { h, named, note } from "./dom.js";
import { count, duration } from "./format.js";
import { figure, plainTable } from "./table.js";

const REASONS = {
  prefix: "It scored best, and holds more of the prompt than the next",
  load: "It scored best, though it holds no more of the prompt than the next",
  tie: "It tied for the best score, and was drawn",
  drawn: "The picker drew it over one that scored higher",
  only_candidate: "No other endpoint passed the filters",
  probe: "It is set aside, and this request was its probe",
  last_resort: "Every endpoint that could serve it was out of use",
};

const HOLD_ENDS = {
  room: "It was held until a cache had room.",
  time_limit: "It was held until its time limit.",
  expiry: "It was held until the queue's expiry.",
  no_space: "It was not held, for lack of space in the queue.",
  drain: "It was held until usher began to drain.",
  client_left: "It was held until its client left.",
  shadow: "usher would have held it.",
};

/** The word for each error, and what it means. */
const ERRORS = {
  server_error: ["failed", "The server, or the gateway in its place, answered with an error."],
  error_in_reply: ["failed", "The reply began as a success, and then carried an error."],
  refused: ["failed", "The server refused it."],
  bad_request: ["failed", "The server said that the request was wrong."],
  stalled: ["stalled", "Its next token was overdue when the stream was closed."],
  empty_reply: ["empty", "The reply ended with no tokens."],
  cut_reply: ["cut short", "The reply stopped before its closing event."],
  left: ["client left", "The stream closed early while its server stayed up, so the client or the gateway probably closed it."],
};

const OUTCOMES = {
  running: ["running", "Its reply has not ended yet.", null],
  completed: ["completed", "Its whole reply was delivered.", "well"],
  unobserved: ["unobserved", "The gateway does not show replies to usher.", null],
  outside_pool: ["outside the pool", "No endpoint that usher knows served it.", null],
  forgotten: ["ended", "It has ended, and newer requests have replaced its record.", null],
  abandoned: ["left the queue", "The client or the gateway gave up while it waited.", "warning"],
};

/** A word or two for how it stands, a sentence that explains them, and their colour's class. */
export function outcomeOf({ outcome, error, status, endpoint, retried, endpoint_lost: isLost }) {
  const code = status >= 300 ? ` ${status}` : "";
  if (isLost) return [`server lost${code}`, "Its server stopped, restarted or left the pool as the request ended.", "critical"];
  if (error && outcome !== "unobserved") {
    const [word, meaning] = ERRORS[error] ?? [error, ""];
    return [word + code, meaning, error === "left" ? "warning" : "critical"];
  }
  if (retried && outcome === "completed") return ["retried, completed", OUTCOMES.completed[1], "warning"];
  if (outcome === "abandoned" && endpoint) return ["abandoned", "Its stream closed before usher saw a reply.", "warning"];
  return OUTCOMES[outcome] ?? [`refused${code}: ${outcome}`, `usher answered it with the error ${outcome}, and sent it to no server.`, "critical"];
}

function candidates({ profile, reason, ranked, candidates: rows }, isOneOfSeveral) {
  const terms = rows[0].terms.map(([title], at) => ({ title, cell: (row) => count(row.terms[at]?.[1]) }));
  const first = { title: "Candidate", text: 28, cell: (row) => named(row.endpoint) };
  const among = ranked > rows.length ? ` These are the best of ${count(ranked)}.` : "";
  return [
    note(isOneOfSeveral ? `The profile ${profile} chose ` : "usher chose ", named(rows[0].endpoint), `. ${REASONS[reason] ?? reason}.${among}`),
    plainTable(`Candidates of ${profile}`, [first, figure("Score", "score"), figure("Matched tokens", "matched_tokens"), ...terms], rows),
  ];
}

export function explanation(pick) {
  const { usage } = pick;
  const story = [
    pick.attempts > 1 && `This is attempt ${pick.attempt} of ${pick.attempts} with this id.`,
    ["Tenant ", named(pick.fairness_id), ` sent it at priority ${pick.priority}.`],
    pick.target_model !== pick.model && ["Its model was rewritten to ", named(pick.target_model), "."],
    pick.wait_ms >= 1 && `It waited for ${duration(pick.wait_ms)}.`,
    HOLD_ENDS[pick.hold],
    pick.endpoint && `usher expected ${count(pick.matched_tokens)} of its ${count(pick.prompt_tokens)} prompt tokens to be cached.`,
    pick.retried && [named(pick.endpoint), " gave no reply, so the gateway tried a fallback."],
    pick.served_by && ["It was served by ", named(pick.served_by), "."],
    pick.first_token_ms != null && `Its first token came after ${duration(pick.first_token_ms)}.`,
    outcomeOf(pick)[1],
    usage && `The reply counts ${count(usage.input)} tokens in, ${count(usage.cached)} cached and ${count(usage.output)} out.`,
  ];
  return [
    h("p", {}, story.map((sentence) => sentence && [sentence, " "])),
    pick.profiles.map((profile) => candidates(profile, pick.profiles.length > 1)),
  ];
}
