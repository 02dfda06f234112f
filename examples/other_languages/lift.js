// A lift that serves calls on five floors. It cannot leave the shaft, which a mask says.
//
//     covey train ppo "exec:node lift.js" --steps 1e5
//
// Or, with `covey train ppo listen:5555` running:  node lift.js 5555
const net = require("net");
const readline = require("readline");

const FLOORS = 5;
const link = process.argv[2] && net.connect({ port: process.argv[2], host: "127.0.0.1", noDelay: true });
const send = (message) => (link || process.stdout).write(JSON.stringify(message) + "\n");
let luck, floor, calls, steps;

// Between 0 and 1. All chance comes from the episode's seed, so a run can be repeated.
function drawn() {
  luck = (Math.imul(luck, 1664525) + 1013904223) >>> 0;
  return luck / 2 ** 32;
}

function seen() {
  return {
    observation: { floor, calls },
    info: { action_mask: [floor > 0, true, floor < FLOORS - 1] },
  };
}

function reset({ seed }) {
  luck = Math.imul(seed, 2654435761) >>> 0;
  [floor, calls, steps] = [0, Array(FLOORS).fill(0), 0];
  return seen();
}

// Down, open the doors, or up. Each call that waits costs 1.
function step(action) {
  floor += action - 1;
  if (action === 1) calls[floor] = 0;
  if (drawn() < 0.3) calls[Math.floor(drawn() * FLOORS)] = 1;
  const reward = -calls.reduce((sum, call) => sum + call);
  return { ...seen(), reward, terminated: false, truncated: ++steps === 50 };
}

send({
  covey: 1,
  observation_space: { dict: { floor: { discrete: FLOORS }, calls: { multi_binary: FLOORS } } },
  action_space: { discrete: 3 },
  token: process.env.COVEY_LISTEN_TOKEN,
});
readline.createInterface({ input: link || process.stdin }).on("line", (line) => {
  const message = JSON.parse(line);
  if (message.error) console.error(message.error);
  if (message.close) process.exit();
  send(message.reset ? reset(message.reset) : step(message.action));
});
