// The parts of the API's answers that the dashboard reads, and what its pages are made of.

type Amounts = Record<string, number>;

interface Asked {
  gpus?: number; gpu_memory_mib?: number; mig?: string; nodes?: number; cpu_milli?: number; memory_mib?: number;
  models: string[]; priority: number; nice: number; grace_ms?: number; time_limit_ms?: number; name?: string; class?: string; project?: string;
}
interface Attempt { number: number; token: number; nodes: string[]; exit_code?: number; reason: string }
interface Used { max_memory_mib?: number; cpu_seconds?: number; max_gpu_memory_mib?: number; mean_gpu_utilization?: number }
type Phase = "kept" | "redone" | "detection" | "waiting" | "restart";
type Timeline = Record<`${Phase}_ms`, number> & { stretches: { phase: Phase; from_unix_ms: number; length_ms: number }[] };
interface Spare { node: string; job?: number; pool?: string; is_ready: boolean }
interface Hang {
  attempt: number; diagnosis: string;
  ranks: { rank: number; node: string; state: string; step?: number; quiet_ms?: number; frame?: string; collective?: number }[];
}
interface Recovery {
  restarts_in_place: number; replaced_nodes: number; hangs: number; last_hang?: Hang; quiet_since_unix_ms?: number;
  slow_node?: { node: string; step_ms: number; usual_step_ms: number }; avoided: { node: string; left_ms: number }[];
  wanted_spares: number; spares: Spare[]; kept?: { nodes: string[]; missing: number; left_ms: number };
}
interface Job {
  stall?: { limit_ms?: number }; timeline?: Timeline; recovery?: Recovery;
  command?: string; directory?: string; used?: Used; past: Attempt[]; exit_code?: number; gpu_utilization?: number; checkpointed_unix_ms?: number;
  array?: number; array_index?: number; array_size?: number; array_throttle?: number; begin_unix_ms?: number; requeue_until_unix_ms?: number;
}
interface Device { index: number; uuid: string; memory_mib: number; fraction: number; mps: boolean; mig?: { profile: string } }
interface Slice { node: string; cpu_milli: number; memory_mib: number; devices: Device[] }
interface Lease {
  id: number; user: string; queue: string; request: Asked; status: string; outcome: string; reason?: string;
  attempt: number; token?: number; slices: Slice[]; evicted_in_ms?: number; submitted_unix_ms: number; run_ms?: number;
  started_unix_ms?: number; ended_unix_ms?: number; time_left_ms?: number; gpu_hours?: number;
  job?: Job; simulated: boolean; idle: boolean; quiet: boolean; goodput?: number; effective_priority: number;
}
interface Explanation {
  lease: Lease; start_unix_ms?: number; ahead: number; changes: string[]; ruled_out: { constraint: string; nodes: number }[];
}
interface PendingGroup {
  reason: string; jobs: number; gpus: number; first: number; users: string[]; ruled_out: Explanation["ruled_out"];
  in_the_way: { id: number; user: string; name?: string; detail: string }[]; more_in_the_way: number; remedies: string[];
}
interface FleetExplanation { totals: Totals; held_back?: string; groups: PendingGroup[]; unexamined: number; not_ready: number }
interface ArraySummary { id: number; size: number; matching: number; counts: Amounts; last_ended_unix_ms?: number }
interface JobRow { lease: Lease; array?: ArraySummary }
/** A job or a whole array that an action is for, with how many of its jobs are in each state. */
interface Target extends JobRow { id: number; counts: Amounts }
/** What the person who is signed in may do to a job. */
interface Rights { owns(lease: Lease): boolean; mayStop(lease: Lease): boolean }
interface Happening { index: number; unix_ms: number; kind: string; lease?: number; user?: string; token?: number; detail: string }
interface Totals {
  nodes: number; gpus: number; leased: number; free: number; stranded: number; out: number; idle: number;
  running: number; stopping: number; waiting: number; waiting_gpus: number; paused: number;
  kept: number; reserved: number; no_agent: number; leftover: number;
}
interface Owner { user: string; queue: string; gpus: number }
interface FleetMap {
  nodes: string[]; gpu_counts: number[]; indexes: number[]; states: string; leased_percent: string; use_percent: string;
  spares: Spare[]; holders: number[]; owners: Owner[]; shared: { gpu: number; leases: number; holders: number[]; percents: string }[];
  reservations: { name: string; start_unix_ms: number; end_unix_ms: number; nodes: number[]; users: string[]; user_count: number; queue?: string }[];
}
interface Overview { unix_ms: number; totals: Totals; map: FleetMap; waiters: Explanation[]; stopping: Lease[]; events: Happening[] }
interface Withdrawal { by: string; reason?: string }
interface Gpu {
  index: number; uuid: string; model: string; memory_mib: number; free_mib: number; leases: number[]; mode: string;
  utilization?: number; used_mib?: number; offline?: Withdrawal; out_of_service?: string; state: string; leased_mib: number;
}
interface Machine {
  name: string; state: string; problem?: string; simulated: boolean; gpus: Gpu[]; labels: Record<string, string>;
  cpu_milli: number; free_cpu_milli: number; memory_mib: number; free_memory_mib: number;
  drain?: Withdrawal; drain_state?: string; spare?: Spare; verdict?: { reason: string; is_out: boolean };
}
interface QueueState {
  name: string; path: string[]; share: number; gpus: number; borrowed_gpus: number; running: number; waiting: number;
  waiting_gpus: number; budget_used_gpu_hours?: number;
  settings: { guarantee?: { gpus: Amounts }; limit?: { gpus: Amounts }; budget_gpu_hours?: number; admins: string[] };
}
type UsageColumn = "user" | "queue" | "project" | "model" | "day" | "month";
interface FleetSample { unix_ms: number; gpus: number; leased: number; waiting: number; busy?: number; queues: Amounts }
interface JobSample { unix_ms: number; attempt: number; gpu_utilization?: number; gpu_memory_used_mib?: number }
interface Member {
  id: number; address: string; role: string; is_learner: boolean; divergence?: string; term?: number; applied_index?: number;
  snapshot_index?: number; digest?: string; version?: string; format?: number;
}
interface Me { user: string; role: string; expires_unix_ms?: number }
/** A link's code or a pasted token, and the secret of the session that it is to bring. */
interface Proof { code?: string; pasted?: string; session: string }

interface Answers {
  WhoAmI: Me;
  CreateSignInCode: Me;
  SignIn: Me;
  SignOut: Me;
  Status: { leader?: number; coordinators: Member[]; cluster_id: string; format: number; recovering_ms?: number; halt?: string };
  GetOverview: Overview;
  GetTrend: { fleet: FleetSample[]; job: JobSample[] };
  GetLease: Lease;
  Explain: Explanation;
  ExplainFleet: FleetExplanation;
  SearchJobs: { rows: JobRow[]; next_page: string; is_partial: boolean; array?: JobRow };
  ListLeases: { leases: Lease[]; next_page: string };
  ListHistory: { jobs: Lease[]; next_page: string };
  ListNodes: { nodes: Machine[] };
  ListQueues: { queues: QueueState[]; next_page: string; windows: string[]; reservations: string[] };
  SumUsage: {
    rows: ({ gpu_hours: number } & { [column in UsageColumn]?: string })[]; gpu_hours: number; running_gpu_hours: number;
    since_unix_ms?: number; until_unix_ms?: number; time_zone: string; missing: string[];
  };
  /** Of every line. */
  Watch: { events: Happening[]; index: number }[];
  Relay: { output: { is_stderr: boolean; data: string }[]; offset: number; dropped: number; is_over: boolean; problem?: string; kept_because?: string };
  Cancel: object;
  UpdateJob: object;
  Requeue: object;
  Pause: object;
  Resume: object;
  SetGpuOffline: object;
  DrainNode: object;
}

interface Tag { name: string; props: Record<string, unknown>; children: (Tag | string)[] }
type Child = Tag | string | number | false | undefined | null | Child[];

/** What the address says, and what a page may do. */
interface Place {
  me: Me;
  /** The part after the page's name. */
  subject: string;
  query: URLSearchParams;
  /** This page's address with other settings. */
  with(changes: Record<string, string>): string;
  redraw(): void;
  /** Asks first, makes the change, and says how it went. */
  act(question: Question, change: (answers: FormData) => Promise<unknown>): void;
}
interface Question { title: string; text: string; verb: string; fields?: Child }
/** `load` is called again and again, and `draw` after each. A page that is unfinished is loaded again without a rest. */
interface Page { title: string; load(): Promise<void>; draw(): Child; isUnfinished?(): boolean }
