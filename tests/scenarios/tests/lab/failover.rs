//! Losing a gateway breaks no connection, and stopping one on purpose loses no packet.

use anyhow::{Context, Result, ensure};
use tombolo_scenarios::{
    equal,
    flows::Flows,
    losses::{Loss, replace_pods},
    stage, traffic,
};

use crate::{
    scenarios,
    world::{WIREGUARD, World},
};

scenarios![
    connections_survive_each_loss_of_a_gateway_with_the_broker_down,
    a_gateway_that_is_cordoned_or_replaced_loses_no_packet,
];

fn connections_survive_each_loss_of_a_gateway_with_the_broker_down(world: &World) -> Result<()> {
    let (east, west) = world.pair(WIREGUARD)?;
    let (hub, on_gateway) = (world.cluster("hub"), world.pod("east", 1)?);
    hub.stop_api_server()?;
    let _outage = stage::until_dropped(|| hub.start_api_server());
    for loss in Loss::ALL {
        world.gateways_in_use("east", &west, 2)?;
        let flows = Flows::start(&east, &west)?;
        let _lost = loss.stage(world.cluster("east"))?;
        ensure!(
            flows.all_pass().with_context(|| format!("{loss:?}"))?.lost > 0,
            "{loss:?} touched no flow"
        );
        if loss == Loss::WanLost {
            traffic::flows_between(&on_gateway, &west)?;
        }
    }
    world.forget_pods();
    Ok(())
}

fn a_gateway_that_is_cordoned_or_replaced_loses_no_packet(world: &World) -> Result<()> {
    let (east, west) = world.pair(WIREGUARD)?;
    world.gateways_in_use("east", &west, 2)?;
    let flows = Flows::start(&east, &west)?;
    replace_pods(world.cluster("east"))?;
    world.gateways_in_use("east", &west, 2)?;

    world.kubectl("east", "cordon east-1")?;
    let cordon = stage::until_dropped(|| world.kubectl("east", "uncordon east-1").map(drop));
    world.status_says("east", "\neast-1 Draining ")?;
    world.gateways_in_use("east", &west, 1)?;
    // Nothing uses it any more, from either side.
    let cut = Loss::WanLost.stage(world.cluster("east"))?;
    flows.all_pass()?;
    drop((cut, cordon));
    world.gateways_in_use("east", &west, 2)?;
    tombolo_scenarios::eventually("packets that were overtaken", || {
        equal(flows.all_pass()?.lost, 0)
    })
}
