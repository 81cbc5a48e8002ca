export const NO_ANSWER = "The server does not answer.";

async function send(method, route, body, signal) {
  // An address that holds the key may not be fetched, so routes are resolved against the bare origin.
  const url = new URL(route, location.origin + location.pathname);
  const response = await fetch(url, { method, body: JSON.stringify(body), signal }).catch(unanswered);
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

function unanswered(error) {
  throw error instanceof TypeError ? new Error(NO_ANSWER) : error;
}

export async function call(method, route, body) {
  return (await send(method, route, body)).json();
}

// Calls `show` with the reply so far.
export async function stream(request, show, signal) {
  const response = await send("POST", "v1/chat/completions", { ...request, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let [unread, text] = ["", ""];
  for (let part; !(part = await reader.read().catch(unanswered)).done; ) {
    const events = (unread + part.value).split("\n\n");
    unread = events.pop();
    for (const chunk of events.filter((line) => line.startsWith("data: {")).map((line) => JSON.parse(line.slice(6)))) {
      if (chunk.error) throw new Error(chunk.error.message);
      show((text += chunk.choices[0].delta.content ?? ""));
    }
  }
}
