//! Gathering, backfill, ageing and defragmentation.

use super::{BY_AGE, tells};
use crate::case::Case;

#[test]
fn of_two_gangs_that_each_need_six_of_eight_one_runs_at_a_time() {
    let case = Case::on(&["2xT4"; 4], "x,0,50,1,4 one,10,100,2,3 two,10,100,2,3 small,20,500,1");
    tells(case, "x 0-50, one 50-150, two 150-250, small 20-520");
}

#[test]
fn a_large_job_starts_in_an_endless_stream_of_small_ones() {
    let stream: String = (0..100).map(|n| format!("s{n},{},70,1,,1d ", n * 10)).collect();
    let wide = |policy: &str| {
        let case = Case::on(&["8xT4"], &format!("{stream} wide,105,10,8")).under(policy);
        case.story(None).split(", ").find(|it| it.starts_with("wide")).unwrap().to_string()
    };
    // The limits of the stream say nothing: all are a day.
    assert_eq!(wide(BY_AGE), "wide 170-180");
    assert_eq!(wide(&format!("{BY_AGE}gather_depth = 0")), "wide 1060-1070");
}

#[test]
fn only_what_is_gone_in_time_backfills() {
    let rows = "a,0,300,2,,300s wide,10,50,4 fits,20,280,1,,280s late,20,10,1,,281s";
    tells(Case::new(1, rows).under(BY_AGE), "a 0-300, wide 300-350, fits 20-300, late 350-360");
}

#[test]
fn the_target_moves_to_nodes_that_come_free_early() {
    let rows = "a,0,900,4,,900s b,0,1000,3,,1000s c,0,100,4,,2000s wide,10,10,4,2 long,20,3000,1,,1d";
    tells(Case::new(3, rows), "a 0-900, b 0-1000, c 0-100, wide 900-910, long 100-3100");
}

#[test]
fn weaker_work_borrows_gathered_room_and_gives_it_back() {
    let rows = "a,0,200,2,,1h wide,10,50,4 spare,20,1000,2,,1d,,,,best-effort";
    tells(Case::new(1, rows), "a 0-200, wide 210-260, spare 20-210 preempted, spare 260-1260");
    let rows = "a,0,200,2,,1h wide,10,50,4 equal,20,1000,2,,1d";
    tells(Case::new(1, rows), "a 0-200, wide 200-250, equal 250-1250");
    tells(
        Case::new(1, rows).under("lend_gathered = true"),
        "a 0-200, wide 230-280, equal 20-230 preempted, equal 280-1280",
    );
}

#[test]
fn ageing_raises_a_place_in_the_queue_and_gives_no_right_to_preempt() {
    let rows = "s1,0,400,4,,,2 low,0,100,4 s2,390,100,4,,,2";
    tells(Case::new(1, rows), "s1 0-400, low 500-600, s2 400-500");
    // Four levels up, it goes first, and the one that it passed does not throw it out.
    tells(Case::new(1, rows).under("ageing = '100s'"), "s1 0-400, low 400-500, s2 500-600");
    let rows = "s1,0,400,4,,,2 low,0,100,4 s2,410,100,4,,,2";
    tells(
        Case::new(1, rows).under("ageing = '100s'"),
        "s1 0-400, low 400-440 preempted, low 540-640, s2 440-540",
    );
}

#[test]
fn a_cpu_job_leaves_each_free_gpu_its_cores() {
    let rows = "c1,0,100,0,,,,32 c2,0,100,0,,,,1 gpu,10,10,4,,,,32";
    tells(Case::new(1, rows).under("cpus_per_gpu = 8"), "c1 0-100, c2 100-200, gpu 10-20");
    tells(Case::new(1, "c1,0,100,0,,,,60 c2,0,100,0,,,,1"), "c1 0-100, c2 100-200");
}

#[test]
fn small_jobs_move_to_make_room_only_if_the_policy_says_so() {
    let rows = "a,0,1000,1 x,0,10,3 b,0,1000,3 wide,100,50,4";
    tells(Case::new(2, rows), "a 0-1000, x 0-10, b 0-1000, wide 1000-1050");
    tells(
        Case::new(2, rows).under("defragment = true"),
        "a 0-130 preempted, a 130-1130, x 0-10, b 0-1000, wide 130-180",
    );
    // With nowhere to go, nobody is moved.
    let rows = "a,0,1000,2 x,0,10,2 b,0,1000,3 wide,100,50,4";
    tells(Case::new(2, rows).under("defragment = true"), "a 0-1000, x 0-10, b 0-1000, wide 1000-1050");
}

#[test]
fn a_gang_that_must_stay_in_a_rack_preempts_and_gathers_in_one() {
    let racked = |rows: &str| {
        let mut case = Case::new(4, rows);
        for (n, node) in case.nodes.iter_mut().enumerate() {
            node.labels.insert("rack".into(), format!("r{}", n / 2).as_str().into());
        }
        for (job, n) in case.jobs.iter_mut().zip(0..) {
            match &*job.name {
                "gang" => job.shape.within = Some("rack".into()),
                _ => job.shape.node = Some(format!("n{}", n % 4).as_str().into()),
            }
        }
        case
    };
    tells(
        racked("a,0,100,4,,,1 b,0,100,4,,,9 c,0,100,4,,,1 d,0,100,4,,,2 gang,10,10,4,2,,5"),
        "a 0-100, b 0-100, c 0-40 preempted, c 50-150, d 0-40 preempted, d 50-150, gang 40-50",
    );
    tells(
        racked(
            "a,0,20,4,,20s b,0,900,4,,900s c,0,20,4,,20s d,0,200,4,,200s gang,10,10,4,2 x,30,500,1 y,30,500,1,,,,1",
        ).under(BY_AGE),
        "a 0-20, b 0-900, c 0-20, d 0-200, gang 200-210, x 900-1400, y 210-710",
    );
}

#[test]
fn a_crowd_that_waits_for_other_hardware_does_not_keep_a_gang_from_gathering() {
    let crowd: String = (0..70).map(|n| format!("h{n},0,1000,4,,{}s,,,,,H100 ", 2_000 + n)).collect();
    let rows = format!("{crowd} a,0,100,2,,100s,,,,,T4 wide,10,10,4,,,,,,,T4 long,20,500,1,,1d,,,,,T4");
    let story = Case::on(&["4xH100", "4xT4"], &rows).story(None);
    assert!(story.ends_with("wide 100-110, long 110-610"), "{story}");
}
