// Light or dark: as the system has it, until the reader chooses the other.
const THEME_KEY = "grpo-guard theme";
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
const systemTheme = () => (systemIsDark.matches ? "dark" : "light");
let chosenTheme = withStorage((storage) => storage.getItem(THEME_KEY));

// A page in a mail's preview has none, and a choice then holds until the next reload.
function withStorage(use) {
  try {
    return use(localStorage);
  } catch {
    return null;
  }
}

function applyTheme() {
  document.documentElement.dataset.theme = chosenTheme || systemTheme();
  drawCharts(true);
}

function switchTheme() {
  const other = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
  chosenTheme = other === systemTheme() ? "" : other;
  withStorage((storage) => storage.setItem(THEME_KEY, chosenTheme));
  applyTheme();
}
