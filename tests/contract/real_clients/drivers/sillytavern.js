// Drives SillyTavern 1.19.0. Modes: kobold, chat, claude, and the Text Completion types koboldcpp,
// ooba, vllm, ollama and generic. The first run compiles its front end and is slow.
const fs = require('node:fs');
const path = require('node:path');
const { CHARACTER, freePort, openPage, serve, sleep, startTavern, tavernControls, until } = require('./common');

const dir = path.dirname(require.resolve('sillytavern/package.json'));
const dataRoot = path.join(dir, '../.cache/sillytavern-data');
const configPath = path.join(dataRoot, 'config.yaml');

// The defaults open a browser, download models and tokenizers, and select the AI Horde.
function prepare(port, server) {
  const user = path.join(dataRoot, 'default-user');
  fs.rmSync(user, { recursive: true, force: true });
  fs.mkdirSync(user, { recursive: true });
  fs.writeFileSync(configPath, JSON.stringify({
    port, listen: false, browserLaunch: { enabled: false }, disableCsrfProtection: true,
    enableDownloadableTokenizers: false, enableServerPluginsAutoUpdate: false,
    extensions: { enabled: false, autoUpdate: false, models: { autoDownload: false } },
  }));
  const settings = JSON.parse(fs.readFileSync(path.join(dir, 'default/content/settings.json')));
  Object.assign(settings, { firstRun: false, username: 'Sam', main_api: 'kobold', api_server: server });
  const prompt = 'Answer as {{char}}, briefly.';
  settings.power_user.sysprompt = { enabled: true, name: 'Short', content: prompt };
  settings.power_user.auto_connect = false;
  settings.oai_settings.chat_completion_source = 'custom';
  settings.oai_settings.prompts.find((entry) => entry.identifier === 'main').content = prompt;
  fs.writeFileSync(path.join(user, 'settings.json'), JSON.stringify(settings));
}

async function open({ server }) {
  const port = await freePort();
  prepare(port, server);
  const tavern = await startTavern(dir, ['--configPath', configPath, '--dataRoot', dataRoot]);
  const home = `http://127.0.0.1:${port}`;
  await fetch(`${home}/api/characters/create`, { method: 'POST', headers: { 'Content-Type': 'application/json' }, body: JSON.stringify(CHARACTER) });
  const { browser, page } = await openPage([home], (url) => /^\/api\/(horde|openrouter)\//.test(url.pathname));
  const ui = tavernControls(page);
  await page.goto(home, { timeout: 90000 });
  await page.waitForSelector('.character_select', { state: 'attached', timeout: 90000 });
  await page.evaluate(() => new Promise((resolve) => {
    const { eventSource, eventTypes } = SillyTavern.getContext();
    eventSource.once(eventTypes.APP_READY, resolve); // fires at once if already ready
  }));
  await ui.collectErrors();
  await page.locator('.character_select', { hasText: CHARACTER.ch_name }).dispatchEvent('click');
  await page.locator('#chat').getByText(CHARACTER.first_mes).first().waitFor({ state: 'attached' });

  async function connect({ server, mode, key = '', model = '', blocking = false, relaxed = true }) {
    await ui.set('#relaxed_api_urls', relaxed); // otherwise Kobold's path is replaced with /api
    let button;
    if (mode === 'kobold') {
      button = '#api_button';
      await ui.set('#main_api', 'kobold');
      await ui.set('#api_url_text', server);
      await ui.set('#streaming_kobold', !blocking);
    } else if (mode === 'chat') {
      button = '#api_button_openai';
      await ui.set('#custom_api_url_text', server);
      await ui.set('#openai_reverse_proxy', '');
      await ui.set('#chat_completion_source', 'custom');
      await ui.set('#main_api', 'openai');
      await ui.set('#api_key_custom', key);
      await ui.set('#custom_model_id', model);
      await ui.set('#stream_toggle', !blocking);
    } else if (mode === 'claude') {
      await page.evaluate(async (url) => { // as if its question about a new proxy had been answered
        const { getStringHash } = await import('/scripts/utils.js');
        SillyTavern.getContext().accountStorage.setItem(`Proxy_SkipConfirm_${getStringHash(url)}`, 'true');
      }, server);
      await ui.set('#openai_reverse_proxy', server);
      await ui.set('#openai_proxy_access_key', key);
      await ui.set('#chat_completion_source', 'claude');
      await ui.set('#main_api', 'openai');
      await ui.set('#stream_toggle', !blocking);
      button = '#api_button_openai';
    } else {
      button = '#api_button_textgenerationwebui';
      await ui.set(`#${mode === 'ooba' ? 'textgenerationwebui' : mode}_api_url_text`, server);
      await ui.set('#textgen_type', mode);
      await ui.set('#main_api', 'textgenerationwebui');
      if (mode !== 'ollama') await ui.set(`#api_key_${mode}`, key);
      if (mode === 'generic') await ui.set('#generic_model_textgenerationwebui', model);
      if (mode === 'ooba') await ui.set('#custom_model_textgenerationwebui', model);
      await ui.set('#streaming_textgenerationwebui', !blocking);
    }
    await sleep(500); // changing the API can start a status check of its own
    const checked = mode !== 'claude' && page.waitForResponse('**/api/backends/*/status'); // it has no check
    await Promise.all([checked, ui.click(button)]);
    await sleep(300);
    const status = () => page.evaluate(() => SillyTavern.getContext().onlineStatus);
    const connected = await until('a connection', async () => await status() !== 'no_connection', 3000).catch(() => false);
    if (mode === 'vllm' && model) await ui.set('#vllm_model', model);
    return { connected, status: await status() };
  }

  return { ...ui, connect, close: () => browser.close().finally(tavern.stop) };
}

serve(open);
