// Says that a request is too big in the page's own terms. The server's advice is about fields of its API.

const TOO_MANY = "has more pictures or clips than the server accepts";

function causeOf({ status, message }) {
  if (status === 413) return "is larger than the server accepts";
  if (message.includes("prompt is too long")) return "is too long for the model";
  return message.includes("limit_mm_per_prompt") ? TOO_MANY : null;
}

/** Offers only the remedies that could help, and `lowerDetail` may be absent. Any other error is returned as it is. */
export function explainOverflow(error, turn, history, restart, lowerDetail) {
  const cause = causeOf(error);
  if (!cause) return error;
  const items = [...history, turn].flatMap((each) => each.items);
  const hasPictures = items.some(({ modality }) => modality === "image");
  const [remedies, advice] = [{}, []];
  if (history.length) {
    remedies["Start a new conversation"] = restart;
    advice.push("start a new conversation");
  }
  if (hasPictures && lowerDetail && cause !== TOO_MANY) {
    remedies["Send at low detail"] = lowerDetail;
    advice.push("send it at low detail");
  }
  if (turn.items.length > 1) advice.push("send fewer files or pages");
  if (!advice.length) advice.push(turn.items.length ? "send a smaller file or less text" : "shorten it");
  const ways = new Intl.ListFormat("en", { type: "disjunction" }).format(advice);
  const message = `This ${history.length ? "conversation" : "message"} ${cause}. You can ${ways}.`;
  return Object.assign(error, { message, remedies, about: turn.draft.attachments });
}
