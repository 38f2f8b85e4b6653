// The data of `grpo-guard view`, which `web/api.py` answers. source_page.js has the same questions.

function serverSource() {
  const token = new URLSearchParams(location.search).get("token") ?? "";

  async function request(path, options = {}) {
    let response;
    try {
      response = await fetch(path, { ...options, headers: { "X-Token": token, "Content-Type": "application/json" } });
    } catch {
      throw Object.assign(new Error("The viewer does not answer. Is grpo-guard view still running?"), { isLost: true });
    }
    const answer = await response.json().catch(() => ({ error: `The viewer answered with ${response.status}.` }));
    if (answer.error) throw Object.assign(new Error(answer.error), { isLost: response.status === 403 });
    return answer;
  }

  const asking = (name) => (params) => request(`api/${address(name, params).slice(2)}`);
  const names = [
    "runs",
    "settings",
    "run",
    "charts",
    "section",
    "study",
    "pattern",
    "search",
    "step",
    "group",
    "prompt",
  ];
  return {
    isServer: true,
    ...Object.fromEntries(names.map((name) => [name, asking(name)])),
    label: (label) => request("api/label", { method: "POST", body: JSON.stringify(label) }),
  };
}
