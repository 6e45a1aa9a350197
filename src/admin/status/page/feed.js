// Reads status.json.

const TIMEOUT_MS = 10_000;

export async function read(parameters) {
  // A URL with a password in it cannot be fetched, and the browser remembers the password anyway.
  const url = new URL("status.json", location.origin + location.pathname);
  url.search = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value != null && value !== ""));
  let reply;
  try {
    reply = await fetch(url, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (reply.ok) return await reply.json();
  } catch {
    throw new Error("usher does not answer");
  }
  const [why] = (await reply.text()).slice(0, 200).split("\n");
  throw new Error(`usher answers ${reply.status} (${why})`);
}
